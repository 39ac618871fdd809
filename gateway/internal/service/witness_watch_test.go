package service

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

// runningProcess never exits. A report would panic, because the test's Service has no uplink.
type runningProcess struct {
	closed    chan struct{}
	closeOnce sync.Once
}

func (p *runningProcess) WaitForExit() bool {
	<-p.closed
	return false
}

func (p *runningProcess) Close() { p.closeOnce.Do(func() { close(p.closed) }) }

func TestAppointWitnessBoundsAndReleasesProcesses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := New(Config{})
		defer s.Close()
		endedCall, cancel := context.WithCancel(t.Context())
		cancel()
		openProcess := func() (Process, error) { return &runningProcess{closed: make(chan struct{})}, nil }
		appointWitness := func(identity string, tokenBytes int, open func() (Process, error)) pb.Code {
			return errs.GetCode(s.AppointWitness(endedCall, auth.Caller{Name: identity}, make([]byte, tokenBytes), open, func() error { return nil }))
		}
		if code := appointWitness("a", 1, openProcess); code != pb.Code_INVALID {
			t.Errorf("a short token gave %v", code)
		}
		if code := appointWitness("a", command.WitnessTokenBytes, func() (Process, error) { return nil, errors.New("a proxy") }); code != pb.Code_INVALID {
			t.Errorf("a proxy gave %v", code)
		}
		for count := 0; appointWitness("greedy", command.WitnessTokenBytes, openProcess) != pb.Code_OVERLOADED; count++ {
			if count > 4096 {
				t.Fatalf("%d processes are watched", count)
			}
		}
		if code := appointWitness("other", command.WitnessTokenBytes, openProcess); code != pb.Code_CODE_UNSPECIFIED {
			t.Errorf("another identity got %v", code)
		}
		time.Sleep(processWatchLinger)
		synctest.Wait()
		if usedBytes := s.processWatches.budget.GetUsedBytes(); usedBytes != 0 {
			t.Errorf("%d bytes are in use after every call has ended", usedBytes)
		}
	})
}
