package service

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/resource"
)

// otherModeTimeout bounds the wait for the second authority, after the first has returned the group.
const otherModeTimeout = 500 * time.Millisecond

// groupPage is one authority's result for ListGroups.
type groupPage struct {
	*pb.ListGroupsResponse
	err error
}

func (p groupPage) hasGroup(name string) bool {
	return len(p.GetGroups()) > 0 && p.Groups[0].Group.Name == name
}

func (p groupPage) isRefused() bool { return errs.GetCode(p.err) == pb.Code_OVERLOADED }

// fetchGroupPage runs req at the authority for mode. isLookup means that the caller needs one group by name.
func (s *Service) fetchGroupPage(ctx context.Context, caller auth.Caller, mode pb.Mode, req *pb.ListGroupsRequest, isLookup bool) groupPage {
	limiter := s.reads.selectAuthority(mode).scans
	if isLookup {
		limiter = s.reads.selectAuthority(mode).lookups
	}
	reply, err := s.executeLimited(ctx, limiter, caller, mode, &pb.Command{Op: &pb.Command_ListGroups{ListGroups: req}})
	return groupPage{reply.GetGroups(), err}
}

// listBothModes queries both authorities concurrently. Once a page contains the group
// named targetName, the other query has otherModeTimeout to finish. targetName may be "".
func (s *Service) listBothModes(ctx context.Context, caller auth.Caller, req *pb.ListGroupsRequest, isLookup bool, targetName string) (fenced, tolerant groupPage) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var queries sync.WaitGroup
	cancelTimer := time.AfterFunc(time.Hour, cancel)
	defer cancelTimer.Stop()
	for mode, page := range map[pb.Mode]*groupPage{pb.Mode_FENCED: &fenced, pb.Mode_TOLERANT: &tolerant} {
		queries.Go(func() {
			*page = s.fetchGroupPage(ctx, caller, mode, req, isLookup)
			if page.hasGroup(targetName) {
				cancelTimer.Reset(otherModeTimeout)
			}
		})
	}
	queries.Wait()
	return fenced, tolerant
}

// resolveMode returns mode, or the mode of the named group if mode is unspecified. It
// accepts a result from only one authority, so a write must use GetGroup instead.
func (s *Service) resolveMode(ctx context.Context, caller auth.Caller, name string, mode pb.Mode) (pb.Mode, error) {
	if mode != pb.Mode_MODE_UNSPECIFIED {
		return mode, nil
	}
	if err := cmp.Or(limits.ValidateName("group name", name), authorizeName(caller, name)); err != nil {
		return mode, err
	}
	fenced, tolerant := s.listBothModes(ctx, caller, &pb.ListGroupsRequest{Prefix: name}, true, name)
	switch {
	case fenced.hasGroup(name) && tolerant.hasGroup(name):
		return mode, newAmbiguousGroupError(name)
	case tolerant.hasGroup(name):
		return pb.Mode_TOLERANT, nil
	case !fenced.hasGroup(name) && tolerant.isRefused():
		return mode, tolerant.err
	case s.cfg.Core == nil:
		return mode, cmp.Or(tolerant.err, newMissingGroupError(name))
	}
	return pb.Mode_FENCED, fenced.err
}

// readGroup executes the read command c at the authority that has the named group.
func (s *Service) readGroup(ctx context.Context, caller auth.Caller, name string, mode pb.Mode, c *pb.Command) (*pb.Reply, error) {
	mode, err := s.resolveMode(ctx, caller, name, mode)
	if err != nil {
		return nil, err
	}
	if command.Lookup(c).Access == command.Scan {
		return s.executeScan(ctx, caller, mode, c)
	}
	return s.executeCommand(ctx, caller, mode, c)
}

// readResource executes the scan c at the authority that has the lock or partition resourceName.
func (s *Service) readResource(ctx context.Context, caller auth.Caller, resourceName string, mode pb.Mode, c *pb.Command) (*pb.Reply, error) {
	if name, _, isPartition := resource.Split(resourceName); isPartition {
		return s.readGroup(ctx, caller, name, mode, c)
	}
	return s.executeScan(ctx, caller, pb.Mode_FENCED, c)
}

// ListGroups returns a page of the groups in req.Mode, or in both modes if it is unspecified.
func (s *Service) ListGroups(ctx context.Context, caller auth.Caller, req *pb.ListGroupsRequest) (page *pb.ListGroupsResponse, err error) {
	if req.Mode == pb.Mode_MODE_UNSPECIFIED {
		page, err = mergePages(s.listBothModes(ctx, caller, req, false, ""))
	} else {
		result := s.fetchGroupPage(ctx, caller, req.Mode, req, false)
		page, err = result.ListGroupsResponse, result.err
	}
	if err != nil {
		return nil, err
	}
	page.Groups = filterRows(caller, page.Groups, func(row *pb.GroupSummary) string { return row.Group.Name })
	page.Next = filterPageToken(caller, page.Next)
	return page, nil
}

// mergePages merges two pages in name order, up to the lower of their page tokens.
func mergePages(fenced, tolerant groupPage) (*pb.ListGroupsResponse, error) {
	if errs.GetCode(fenced.err) == pb.Code_NO_CORE {
		return tolerant.ListGroupsResponse, tolerant.err
	}
	if fenced.isRefused() || fenced.err != nil && tolerant.err != nil {
		return nil, fenced.err
	}
	if tolerant.isRefused() {
		return nil, tolerant.err
	}
	page := &pb.ListGroupsResponse{Groups: slices.Concat(fenced.GetGroups(), tolerant.GetGroups())}
	if err := cmp.Or(fenced.err, tolerant.err); err != nil {
		page.Incomplete = err.Error()
	}
	page.Next = cmp.Or(fenced.GetNext(), tolerant.GetNext())
	if tolerant.GetNext() != "" {
		page.Next = min(page.Next, tolerant.Next)
	}
	page.Groups = slices.DeleteFunc(page.Groups, func(s *pb.GroupSummary) bool { return page.Next != "" && s.Group.Name >= page.Next })
	slices.SortStableFunc(page.Groups, func(a, b *pb.GroupSummary) int { return cmp.Compare(a.Group.Name, b.Group.Name) })
	return page, nil
}

// filterPageToken returns the page token next, which is a name, if caller may use that name.
// Otherwise it returns the first of caller's prefixes that sorts after next, or "".
func filterPageToken(caller auth.Caller, next string) string {
	if next == "" || caller.MayUse(next) {
		return next
	}
	for _, prefix := range slices.Sorted(slices.Values(caller.Prefixes)) {
		if prefix > next {
			return prefix
		}
	}
	return ""
}

// filterRows deletes the rows whose names caller's prefixes do not cover.
func filterRows[T any](caller auth.Caller, rows []T, getName func(T) string) []T {
	return slices.DeleteFunc(rows, func(row T) bool { return !caller.MayUse(getName(row)) })
}

const (
	// groupLookupTimeout is longer than a leader election in either tier, and shorter than
	// the default call timeout, so that the caller receives the error.
	groupLookupTimeout       = 4 * time.Second
	groupLookupRetryInterval = 250 * time.Millisecond
)

// GetGroup returns a group. If req.Mode is unspecified it requires a result from every
// configured authority, so a write can rely on the returned mode.
func (s *Service) GetGroup(ctx context.Context, caller auth.Caller, req *pb.GetGroupRequest) (*pb.Group, error) {
	if err := cmp.Or(limits.ValidateName("group name", req.Group), authorizeName(caller, req.Group)); err != nil {
		return nil, err
	}
	query := &pb.ListGroupsRequest{Prefix: req.Group} // an exact match sorts first
	if req.Mode != pb.Mode_MODE_UNSPECIFIED || s.cfg.Core == nil {
		return selectGroup(req.Group, s.fetchGroupPage(ctx, caller, cmp.Or(req.Mode, pb.Mode_TOLERANT), query, true))
	}
	ctx, cancel := context.WithTimeout(ctx, groupLookupTimeout)
	defer cancel()
	for {
		fenced, tolerant := s.listBothModes(ctx, caller, query, true, "")
		err := cmp.Or(fenced.err, tolerant.err)
		if err == nil && tolerant.Incomplete != "" && !tolerant.hasGroup(req.Group) {
			err = errs.New(pb.Code_UNAVAILABLE, "%s", tolerant.Incomplete)
		}
		if err == nil {
			return selectGroup(req.Group, fenced, tolerant)
		}
		if errs.GetCode(err) == pb.Code_OVERLOADED {
			return nil, err
		}
		if fenced.err == nil && tolerant.err == nil && leasetime.Sleep(ctx, groupLookupRetryInterval) {
			continue
		}
		return nil, errs.New(pb.Code_UNAVAILABLE, "cannot tell whether %q means a fenced or a tolerant group (%v); specify the mode, or retry", req.Group, err).WithCause(pb.Cause_CAUSE_MODE_UNKNOWN)
	}
}

// selectGroup returns the group with the given name, which must be in exactly one of pages.
func selectGroup(name string, pages ...groupPage) (group *pb.Group, err error) {
	for _, page := range pages {
		switch {
		case page.err != nil:
			return nil, page.err
		case page.hasGroup(name) && group != nil:
			return nil, newAmbiguousGroupError(name)
		case page.hasGroup(name):
			group = page.Groups[0].Group
		}
	}
	if group == nil {
		return nil, newMissingGroupError(name)
	}
	return group, nil
}

func newAmbiguousGroupError(name string) error {
	return errs.New(pb.Code_INVALID, "both a fenced and a tolerant group are named %q; specify the mode", name).WithCause(pb.Cause_CAUSE_MODE_AMBIGUOUS)
}

func newMissingGroupError(name string) error {
	return errs.New(pb.Code_NOT_FOUND, "there is no group %q; list the groups to check the name", name).WithCause(pb.Cause_CAUSE_GROUP_NOT_FOUND)
}

// resolveGroupUID returns the mode of the group that currently has the given name. It sets *uid if that
// is 0, so that a delayed duplicate of a command cannot affect a later group with the same name.
// canCreate means that the command creates the group if there is none.
func (s *Service) resolveGroupUID(ctx context.Context, caller auth.Caller, name string, mode pb.Mode, uid *uint64, canCreate bool) (pb.Mode, error) {
	if mode != pb.Mode_MODE_UNSPECIFIED && *uid != 0 {
		return mode, nil
	}
	group, err := s.GetGroup(ctx, caller, &pb.GetGroupRequest{Group: name, Mode: mode})
	switch {
	case err == nil:
		mode, *uid = group.Mode, cmp.Or(*uid, group.Uid)
	case errs.GetCode(err) != pb.Code_NOT_FOUND, mode == pb.Mode_MODE_UNSPECIFIED && s.cfg.Core == nil:
		return mode, err
	case !canCreate:
		// The command is sent anyway, because it may be a retry of a DeleteGroup that succeeded.
		*uid = cmp.Or(*uid, limits.NoGroupUID)
	}
	return cmp.Or(mode, pb.Mode_FENCED), nil
}

// changeGroup executes c on the group that currently has the given name. uid points to the group uid in c.
func (s *Service) changeGroup(ctx context.Context, caller auth.Caller, name string, mode pb.Mode, uid *uint64, c *pb.Command) (*pb.Group, error) {
	mode, err := s.resolveGroupUID(ctx, caller, name, mode, uid, c.GetSetGroup() != nil)
	if err != nil {
		return nil, err
	}
	reply, err := s.executeCommand(ctx, caller, mode, c)
	return reply.GetGroup(), err
}
