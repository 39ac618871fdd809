package service

import (
	"log/slog"
	"sync/atomic"
	"testing"

	"github.com/doyen/doyen/gateway/uplink"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

// saveRejectingAuthority rejects every Save as overloaded, and accepts smaller commands.
type saveRejectingAuthority struct {
	pb.UnimplementedAuthorityServer
	hasReleased atomic.Bool
}

func (a *saveRejectingAuthority) Submit(stream pb.Authority_SubmitServer) error {
	for replies := (&pb.Replies{Incarnation: "test"}); stream.Send(replies) == nil; {
		frame, err := stream.Recv()
		if err != nil {
			return err
		}
		replies = new(pb.Replies)
		for _, c := range frame.Commands {
			reply := &pb.Reply{Call: c.Call}
			if c.GetSave() != nil {
				reply = errs.New(pb.Code_OVERLOADED, "full").Reply(c.Call)
			} else if c.GetRelease() != nil {
				a.hasReleased.Store(true)
			}
			replies.Replies = append(replies.Replies, reply)
		}
	}
	return nil
}

func TestRejectedSaveWithholdsRelease(t *testing.T) {
	var endpoint transport.Endpoint
	listener, err := endpoint.Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	authority, server := new(saveRejectingAuthority), endpoint.NewServer()
	pb.RegisterAuthorityServer(server, authority)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	getRoute := func() ([]string, <-chan struct{}) { return []string{listener.Addr().String()}, nil }
	core := uplink.New(uplink.Config{Mode: pb.Mode_FENCED, Route: getRoute, Logger: slog.New(slog.DiscardHandler)})
	defer core.Close()
	s := New(Config{Core: core})
	defer s.Close()
	session, err := s.NewSession(s.NewValidator(auth.Caller{}, pb.Mode_FENCED), 1, 1)
	if err != nil {
		t.Fatal(err)
	}
	err = session.RunAttached(t.Context(), func(a *Attachment) error {
		commands := []*pb.Command{{Op: &pb.Command_Save{Save: new(pb.Save)}}, {Op: &pb.Command_Release{Release: new(pb.Release)}}}
		_, err := a.FetchSnapshot(t.Context(), commands, 0, nil)
		return err
	})
	if errs.GetCode(err) != pb.Code_OVERLOADED || authority.hasReleased.Load() {
		t.Errorf("got %v and released=%v, expected OVERLOADED and no release", err, authority.hasReleased.Load())
	}
}
