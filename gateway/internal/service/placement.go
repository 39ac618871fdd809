package service

import (
	"context"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/resource"
)

// MovePartition starts to hand a partition off to a worker, and pins it there if req.Pin is set.
func (s *Service) MovePartition(ctx context.Context, caller auth.Caller, req *pb.MovePartitionRequest) (*pb.Done, error) {
	return s.changePartition(ctx, caller, req.Resource, req.Mode, &req.GroupUid, &pb.Command{Op: &pb.Command_MovePartition{MovePartition: req}})
}

// UnpinPartition removes a partition's pin.
func (s *Service) UnpinPartition(ctx context.Context, caller auth.Caller, req *pb.UnpinPartitionRequest) (*pb.Done, error) {
	return s.changePartition(ctx, caller, req.Resource, req.Mode, &req.GroupUid, &pb.Command{Op: &pb.Command_UnpinPartition{UnpinPartition: req}})
}

// changePartition is changeGroup for the group of the partition resourceName.
func (s *Service) changePartition(ctx context.Context, caller auth.Caller, resourceName string, mode pb.Mode, uid *uint64, c *pb.Command) (*pb.Done, error) {
	group, _, isPartition := resource.Split(resourceName)
	if !isPartition {
		return nil, errs.New(pb.Code_INVALID, "the resource %q is not a partition; use GROUP#N or GROUP#NAME", resourceName)
	}
	_, err := s.changeGroup(ctx, caller, group, mode, uid, c)
	return new(pb.Done), err
}

// SetWorkerWeight changes the weight of a group's running workers of one name.
func (s *Service) SetWorkerWeight(ctx context.Context, caller auth.Caller, req *pb.SetWorkerWeightRequest) (*pb.Done, error) {
	_, err := s.changeGroup(ctx, caller, req.Group, req.Mode, &req.GroupUid, &pb.Command{Op: &pb.Command_SetWorkerWeight{SetWorkerWeight: req}})
	return new(pb.Done), err
}

// EvictWorker stops renewing the sessions of the workers of one name, in one group or in all.
func (s *Service) EvictWorker(ctx context.Context, caller auth.Caller, req *pb.EvictWorkerRequest) (*pb.EvictWorkerResponse, error) {
	mode := req.Mode
	switch {
	case req.Group != "":
		var err error
		if mode, err = s.resolveGroupUID(ctx, caller, req.Group, mode, &req.GroupUid, false); err != nil {
			return nil, err
		}
	case mode == pb.Mode_MODE_UNSPECIFIED && s.cfg.Core != nil:
		return s.evictInBothModes(ctx, caller, req)
	case mode == pb.Mode_MODE_UNSPECIFIED:
		mode = pb.Mode_TOLERANT
	}
	return s.evictInMode(ctx, caller, mode, req)
}

func (s *Service) evictInMode(ctx context.Context, caller auth.Caller, mode pb.Mode, req *pb.EvictWorkerRequest) (*pb.EvictWorkerResponse, error) {
	reply, err := s.executeCommand(ctx, caller, mode, &pb.Command{Op: &pb.Command_EvictWorker{EvictWorker: proto.CloneOf(req)}})
	return reply.GetEvicted(), err
}

// evictInBothModes calls the authorities concurrently, so that one that is unreachable does not prevent
// the eviction at the other.
func (s *Service) evictInBothModes(ctx context.Context, caller auth.Caller, req *pb.EvictWorkerRequest) (*pb.EvictWorkerResponse, error) {
	var (
		fenced    *pb.EvictWorkerResponse
		fencedErr error
		call      sync.WaitGroup
	)
	call.Go(func() { fenced, fencedErr = s.evictInMode(ctx, caller, pb.Mode_FENCED, req) })
	tolerant, tolerantErr := s.evictInMode(ctx, caller, pb.Mode_TOLERANT, req)
	call.Wait()
	for _, err := range []error{fencedErr, tolerantErr} {
		if err != nil && errs.GetCode(err) != pb.Code_NOT_FOUND {
			return nil, err
		}
	}
	if fencedErr != nil && tolerantErr != nil {
		return nil, errs.New(pb.Code_NOT_FOUND, "no group has a worker %q; list the workers to check the name", req.Worker).WithCause(pb.Cause_CAUSE_WORKER_NOT_FOUND)
	}
	return &pb.EvictWorkerResponse{Sessions: fenced.GetSessions() + tolerant.GetSessions()}, nil
}
