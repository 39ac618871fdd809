package service

import (
	"cmp"
	"context"

	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// ReportExit ends the sessions that caller's identity opened with the hash of req.Token. It reports to
// both authorities concurrently, so that an outage of one does not delay the other.
func (s *Service) ReportExit(ctx context.Context, caller auth.Caller, req *pb.ReportExitRequest) (*pb.Done, error) {
	sendReport := func(mode pb.Mode) error {
		_, err := s.executeCommand(ctx, caller, mode, &pb.Command{Op: &pb.Command_ReportExit{ReportExit: &pb.ReportExitRequest{Token: req.Token}}})
		return err
	}
	tolerantErr := make(chan error, 1)
	go func() { tolerantErr <- sendReport(pb.Mode_TOLERANT) }()
	var fencedErr error
	if s.cfg.Core != nil {
		fencedErr = sendReport(pb.Mode_FENCED)
	}
	return new(pb.Done), cmp.Or(fencedErr, <-tolerantErr)
}
