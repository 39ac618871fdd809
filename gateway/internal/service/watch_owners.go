package service

import (
	"context"

	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/proto/assignment"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/fanout"
	"github.com/doyen/doyen/proto/watch"
)

// ownersPerMessage keeps a message within the size limit as JSON, with names of the maximum length.
const ownersPerMessage = 128

// WatchOwners sends a group's changes as one row per partition.
func (s *Service) WatchOwners(ctx context.Context, caller auth.Caller, req *pb.WatchOwnersRequest, watcher *fanout.Watcher) error {
	var roster assignment.Roster
	return s.serveFeed(ctx, caller, &pb.WatchRequest{Group: req.Group, Mode: req.Mode}, watch.Subscriber{
		OnStale: func() error {
			spec := roster.Group().GetSpec()
			return watcher.Send(&pb.WatchOwnersResponse{Stale: true, Partitions: spec.GetPartitions(), Named: spec.GetNamed(), Revision: roster.Revision()})
		},
		OnRevision: func(parts []*pb.Update) error {
			previous := roster.Group().GetSpec()
			roster.Apply(parts)
			spec := roster.Group().GetSpec() // nil if there is no such group
			isResized := spec.GetPartitions() != previous.GetPartitions() || spec.GetNamed() != previous.GetNamed()
			if isResized && !parts[0].Snapshot && spec != nil {
				return watch.ErrSnapshotRequired // a reset lists every partition
			}
			isReset, rowCount := isResized || parts[0].Snapshot, assignment.CountRows(parts)
			buildMessage := func(index int) proto.Message {
				endRow := min(rowCount, (index+1)*ownersPerMessage)
				return &pb.WatchOwnersResponse{
					Owners: roster.BuildOwners(parts, index*ownersPerMessage, endRow), Reset_: isReset && index == 0, More: endRow < rowCount,
					Partitions: spec.GetPartitions(), Named: spec.GetNamed(), Revision: roster.Revision(),
				}
			}
			if rowCount == 0 {
				return watcher.Send(buildMessage(0))
			}
			return watcher.SendOwners(ctx, parts, (rowCount+ownersPerMessage-1)/ownersPerMessage, buildMessage)
		},
	})
}

// WatchLock sends a lock's current state, and then each change.
func (s *Service) WatchLock(ctx context.Context, caller auth.Caller, req *pb.WatchLockRequest, watcher *fanout.Watcher) error {
	return s.serveFeed(ctx, caller, &pb.WatchRequest{Lock: req.Name}, watch.Subscriber{
		OnStale: func() error { return watcher.Send(&pb.WatchLockResponse{Stale: true}) },
		OnRevision: func(parts []*pb.Update) error {
			if parts[0].Beat {
				return watcher.Send(new(pb.WatchLockResponse))
			}
			for _, update := range parts {
				for _, lock := range update.Locks {
					if err := watcher.Send(&pb.WatchLockResponse{Lock: lock}); err != nil {
						return err
					}
				}
			}
			return nil
		},
	})
}
