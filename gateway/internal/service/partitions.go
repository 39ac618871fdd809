package service

import (
	"context"

	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/nameset"
)

// namesRequest is the common part of the requests that change a group's names.
type namesRequest interface {
	GetGroup() string
	GetMode() pb.Mode
}

// newNameEditor returns an editor of the group in req, whose commands are authorized for caller.
// If groupUID is not 0, the authority refuses the commands unless the group has that uid.
func (s *Service) newNameEditor(ctx context.Context, caller auth.Caller, req namesRequest, requestID string, groupUID uint64) (nameset.Editor, error) {
	if err := limits.ValidateText("request id", requestID); err != nil {
		return nameset.Editor{}, err
	}
	group, err := s.GetGroup(ctx, caller, &pb.GetGroupRequest{Group: req.GetGroup(), Mode: req.GetMode()})
	if err != nil {
		return nameset.Editor{}, err
	}
	if groupUID == 0 {
		groupUID = group.Uid
	}
	return nameset.Editor{
		Group: &pb.Group{Name: group.Name, Mode: group.Mode, Spec: group.Spec, Uid: groupUID}, RequestID: requestID,
		ListOwners: func(ctx context.Context, req *pb.ListOwnersRequest) (*pb.ListOwnersResponse, error) {
			return s.ListOwners(ctx, caller, req)
		},
		AddPartitions: func(ctx context.Context, req *pb.AddPartitionsRequest) (*pb.ChangePartitionsResponse, error) {
			reply, err := s.executeCommand(ctx, caller, req.Mode, &pb.Command{Op: &pb.Command_AddPartitions{AddPartitions: req}})
			return reply.GetChangedPartitions(), err
		},
		RemovePartitions: func(ctx context.Context, req *pb.RemovePartitionsRequest) (*pb.ChangePartitionsResponse, error) {
			reply, err := s.executeCommand(ctx, caller, req.Mode, &pb.Command{Op: &pb.Command_RemovePartitions{RemovePartitions: req}})
			return reply.GetChangedPartitions(), err
		},
	}, nil
}

// AddPartitions adds names to a named group, in as many commands as they need.
func (s *Service) AddPartitions(ctx context.Context, caller auth.Caller, req *pb.AddPartitionsRequest) (*pb.ChangePartitionsResponse, error) {
	editor, err := s.newNameEditor(ctx, caller, req, req.RequestId, req.GroupUid)
	if err != nil {
		return nil, err
	}
	return editor.Add(ctx, req.Names)
}

// RemovePartitions starts to remove names from a named group, in as many commands as they need.
func (s *Service) RemovePartitions(ctx context.Context, caller auth.Caller, req *pb.RemovePartitionsRequest) (*pb.ChangePartitionsResponse, error) {
	editor, err := s.newNameEditor(ctx, caller, req, req.RequestId, req.GroupUid)
	if err != nil {
		return nil, err
	}
	return editor.Remove(ctx, req.Names)
}

// SyncPartitions makes a named group's names within the range of req equal to req.Names.
func (s *Service) SyncPartitions(ctx context.Context, caller auth.Caller, req *pb.SyncPartitionsRequest) (*pb.ChangePartitionsResponse, error) {
	editor, err := s.newNameEditor(ctx, caller, req, "", 0)
	if err != nil {
		return nil, err
	}
	editor.Range = nameset.Range{From: req.From, Before: req.Before}
	return editor.Sync(ctx, req.Names, req.AllowEmpty)
}
