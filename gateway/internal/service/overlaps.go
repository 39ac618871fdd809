package service

import (
	"context"

	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// AcknowledgeOverlaps stops the delivery of reports to the owners of their partitions.
func (s *Service) AcknowledgeOverlaps(ctx context.Context, caller auth.Caller, req *pb.AcknowledgeOverlapsRequest) (*pb.Done, error) {
	_, err := s.executeCommand(ctx, caller, pb.Mode_TOLERANT, &pb.Command{Op: &pb.Command_AcknowledgeOverlaps{AcknowledgeOverlaps: req}})
	return new(pb.Done), err
}
