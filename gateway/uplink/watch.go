package uplink

import (
	"context"
	"errors"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/watch"
)

// RunWatch runs one watch at the authority, until the watch or the upstream stream fails.
func (u *Uplink) RunWatch(ctx context.Context, req *pb.WatchRequest, onRevision func([]*pb.Update) error) error {
	conn, ctx, cancel, err := u.WaitForConn(ctx)
	if err != nil {
		return err
	}
	defer cancel()
	// A rollback reuses revisions under the same cluster id. After a rollback, watchers receive a
	// different incarnation, so that they take a snapshot and do not resume.
	var suffix string
	if _, verdict := u.getIdentityState(); verdict.RollbackTermID != "" {
		suffix = "/" + verdict.RollbackTermID
	}
	req = proto.CloneOf(req)
	if clusterID, found := strings.CutSuffix(req.Incarnation, suffix); found {
		req.Incarnation = clusterID
	} else {
		req.Incarnation = ""
	}
	openStream := func(ctx context.Context) (watch.Stream, error) { return pb.NewAuthorityClient(conn).Follow(ctx, req) }
	return watch.ReadStream(ctx, openStream, func(parts []*pb.Update) error {
		if parts[0].Incarnation != "" {
			parts[0].Incarnation += suffix
		}
		return onRevision(parts)
	})
}

var errSnapshotReceived = errors.New("snapshot received")

// FetchTable fetches a group's current state from the authority.
func (u *Uplink) FetchTable(ctx context.Context, group string) (*assignment.Table, error) {
	req := &pb.WatchRequest{Group: group}
	if err := limits.ValidateWatch(req); err != nil {
		return nil, err
	}
	t := new(assignment.Table)
	err := u.RunWatch(ctx, req, func(parts []*pb.Update) error {
		if err := t.Apply(parts); err != nil {
			return err
		}
		return errSnapshotReceived
	})
	if !errors.Is(err, errSnapshotReceived) {
		return nil, err
	}
	if t.Group == nil {
		return nil, errs.New(pb.Code_NOT_FOUND, "there is no group %q; list the groups to check the name", group).WithCause(pb.Cause_CAUSE_GROUP_NOT_FOUND)
	}
	return t, nil
}
