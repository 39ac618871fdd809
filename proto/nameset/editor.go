// Package nameset changes the partitions of a named group, in batches. The gateway, the SDK and the CLI
// all use it, so that each accepts the same lists. It is not stable API.
package nameset

import (
	"cmp"
	"context"
	"crypto/rand"
	"slices"
	"strconv"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/paging"
	"github.com/doyen/doyen/proto/resource"
	"github.com/doyen/doyen/proto/retry"
)

// Range is the names that sort at or after From, and below Before. An empty Before is no upper bound.
type Range struct{ From, Before string }

func (r Range) contains(name string) bool {
	return name >= r.From && (r.Before == "" || name < r.Before)
}

// Editor changes one group's names. Each method cleans its list with resource.CleanNames, and validates every name
// before it changes anything.
//
// After an error, the response counts the batches that were applied, and the call is safe to repeat.
type Editor struct {
	// Group is the result of GetGroup. Its mode and uid are sent with every batch.
	Group *pb.Group
	// RequestID is the idempotency key from which the batches' keys derive. If it is empty, they are random.
	RequestID string
	// Range limits Sync to a part of the group. The zero value covers every name.
	Range Range

	ListOwners       func(context.Context, *pb.ListOwnersRequest) (*pb.ListOwnersResponse, error)
	AddPartitions    func(context.Context, *pb.AddPartitionsRequest) (*pb.ChangePartitionsResponse, error)
	RemovePartitions func(context.Context, *pb.RemovePartitionsRequest) (*pb.ChangePartitionsResponse, error)
}

// NewEditor returns an editor of group that calls gateway.
func NewEditor(gateway pb.GatewayClient, group *pb.Group) Editor {
	return Editor{
		Group: group,
		ListOwners: func(ctx context.Context, req *pb.ListOwnersRequest) (*pb.ListOwnersResponse, error) {
			return gateway.ListOwners(ctx, req)
		},
		AddPartitions: func(ctx context.Context, req *pb.AddPartitionsRequest) (*pb.ChangePartitionsResponse, error) {
			return gateway.AddPartitions(ctx, req)
		},
		RemovePartitions: func(ctx context.Context, req *pb.RemovePartitionsRequest) (*pb.ChangePartitionsResponse, error) {
			return gateway.RemovePartitions(ctx, req)
		},
	}
}

// Add adds the names that the group lacks.
func (e Editor) Add(ctx context.Context, names []string) (*pb.ChangePartitionsResponse, error) {
	names = resource.CleanNames(names)
	if err := cmp.Or(e.validateGroup(), validateNames(names)); err != nil {
		return nil, err
	}
	return e.applyChanges(ctx, names, nil)
}

// Remove removes the names that the group has.
func (e Editor) Remove(ctx context.Context, names []string) (*pb.ChangePartitionsResponse, error) {
	names = resource.CleanNames(names)
	if err := cmp.Or(e.validateGroup(), validateNames(names)); err != nil {
		return nil, err
	}
	return e.applyChanges(ctx, nil, names)
}

// Sync adds and removes partitions until the group has exactly names. It refuses an empty list unless
// allowEmpty is true. It is not atomic with respect to other changes.
func (e Editor) Sync(ctx context.Context, names []string, allowEmpty bool) (*pb.ChangePartitionsResponse, error) {
	additions, removals, err := e.PlanSync(ctx, names, allowEmpty)
	if err != nil {
		return nil, err
	}
	return e.applyChanges(ctx, additions, removals)
}

// PlanSync returns the names that Sync would add and remove. A partition whose removal is pending counts as absent.
func (e Editor) PlanSync(ctx context.Context, names []string, allowEmpty bool) (additions, removals []string, err error) {
	if err := e.validateGroup(); err != nil {
		return nil, nil, err
	}
	var current []string
	for page, err := range paging.Iterate(func(from uint32) (*pb.ListOwnersResponse, error) {
		return e.ListOwners(ctx, &pb.ListOwnersRequest{Group: e.Group.Name, Mode: e.Group.Mode, From: from})
	}) {
		if err != nil {
			return nil, nil, err
		}
		for _, row := range page.Owners {
			if !row.Removing && e.Range.contains(row.Name) {
				current = append(current, row.Name)
			}
		}
	}
	additions, removals, err = limits.PlanSync(current, names, allowEmpty)
	if index := slices.IndexFunc(additions, func(name string) bool { return !e.Range.contains(name) }); index >= 0 {
		return nil, nil, errs.New(pb.Code_INVALID, "the name %q is outside the range from %q to before %q; send it with its own range", additions[index], e.Range.From, e.Range.Before)
	}
	return additions, removals, err
}

func (e Editor) validateGroup() error {
	if spec := e.Group.GetSpec(); !spec.GetNamed() {
		return errs.New(pb.Code_CONFLICT, "the group %q has %d hashed partitions, which have no names; create another group as named", e.Group.GetName(), spec.GetPartitions()).
			WithCause(pb.Cause_CAUSE_GROUP_KIND_MISMATCH)
	}
	return nil
}

func validateNames(names []string) error {
	return cmp.Or(limits.ValidatePartitionCount(uint32(len(names))), limits.ValidatePartitionNames(names))
}

// applyChanges sends the removals first, so that a group at the partition limit can replace names. A removed
// partition counts until its holder releases it, so additions above the limit are retried for a hand-off timeout.
func (e Editor) applyChanges(ctx context.Context, additions, removals []string) (*pb.ChangePartitionsResponse, error) {
	g, total, baseID := e.Group, new(pb.ChangePartitionsResponse), cmp.Or(e.RequestID, rand.Text())
	batchIndex := -1
	nextRequestID := func() string {
		if batchIndex++; batchIndex == 0 {
			return baseID
		}
		return baseID + "/" + strconv.Itoa(batchIndex)
	}
	for batch := range limits.ChunkNames(removals) {
		response, err := e.RemovePartitions(ctx, &pb.RemovePartitionsRequest{Group: g.Name, Mode: g.Mode, GroupUid: g.Uid, Names: batch, RequestId: nextRequestID()})
		if err != nil {
			return total, err
		}
		total.Removed += response.GetRemoved()
	}
	releaseDeadline := time.Now().Add(g.Spec.GetHandoffTimeout().AsDuration() + limits.DefaultTTL)
	for batch := range limits.ChunkNames(additions) {
		request := &pb.AddPartitionsRequest{Group: g.Name, Mode: g.Mode, GroupUid: g.Uid, Names: batch, RequestId: nextRequestID()}
		response, err := e.AddPartitions(ctx, request)
		var backoff retry.Backoff
		for len(removals) > 0 && errs.GetCode(err) == pb.Code_LIMIT && time.Now().Before(releaseDeadline) && leasetime.Sleep(ctx, backoff.NextDelay()) {
			request.RequestId = nextRequestID()
			response, err = e.AddPartitions(ctx, request)
		}
		if err != nil {
			return total, err
		}
		total.Added += response.GetAdded()
	}
	return total, nil
}
