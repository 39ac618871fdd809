package fanout

import (
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/proto/assignment"
	"github.com/doyen/doyen/proto/budget"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/transport"
)

func buildLargestSnapshot() []*pb.Update {
	table := assignment.Table{Group: new(pb.Group)}
	table.Grow(limits.MaxPartitions)
	return table.EncodeSnapshot()
}

// serveSnapshot serves parts to one watcher of identity.
func serveSnapshot(ctx context.Context, s *Server, identity string, parts []*pb.Update, send func(any) error) error {
	return s.Serve(ctx, budget.NewKey(identity, 0), send, func(ctx context.Context, w *Watcher) error { return w.SendUpdates(ctx, parts) })
}

func assertBudgetsUnused(t *testing.T, s *Server) {
	t.Helper()
	synctest.Wait()
	if usedBytes := s.watcherBudget.GetUsedBytes() + s.snapshotBudget.GetUsedBytes(); usedBytes != 0 || len(s.revisions) != 0 {
		t.Errorf("%d bytes and %d revisions are in use, expected none", usedBytes, len(s.revisions))
	}
}

func TestConcurrentWatchersShareOnePacedEncoding(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const watcherCount = 300
		s, parts, startTime := NewServer("test", 64<<20, nil), buildLargestSnapshot(), time.Now()
		s.pacer = newPacer(100 << 20)
		var marshalCount atomic.Int64
		var watchers sync.WaitGroup
		for range watcherCount {
			watchers.Go(func() {
				err := serveSnapshot(t.Context(), s, "", parts, func(message any) error {
					time.Sleep(time.Millisecond)
					_, err := message.(transport.SharedMessage).Encode(transport.Protobuf, func(m proto.Message) ([]byte, error) {
						marshalCount.Add(1)
						return proto.Marshal(m)
					})
					return err
				})
				if err != nil {
					t.Error(err)
				}
			})
		}
		watchers.Wait()
		if int(marshalCount.Load()) != len(parts) {
			t.Errorf("got %d encodings of %d parts", marshalCount.Load(), len(parts))
		}
		if elapsed := time.Since(startTime); elapsed < 4*time.Second || elapsed > 5*time.Second {
			t.Errorf("458 MiB at 100 MiB/s took %v of virtual time", elapsed)
		}
		assertBudgetsUnused(t, s)
	})
}

func TestStalledWatchersExhaustOnlyTheirOwnShare(t *testing.T) {
	for budgetName, watcherBudgetBytes := range map[string]int{"test_watchers": 20 * WatcherBytes, "test_snapshots": 64 << 20} {
		t.Run(budgetName, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const watcherCount = 20
				s, streamsClosed, results := NewServer("test", watcherBudgetBytes, nil), make(chan struct{}), make(chan error, watcherCount)
				for range watcherCount {
					go func() {
						results <- serveSnapshot(t.Context(), s, "stalled", buildLargestSnapshot(), func(any) error { <-streamsClosed; return io.EOF })
					}()
				}
				synctest.Wait()
				refusalCount := len(results)
				if refusalCount == 0 {
					t.Error("no watcher was refused")
				}
				if err := serveSnapshot(t.Context(), s, "other", buildLargestSnapshot(), func(any) error { return nil }); err != nil {
					t.Errorf("another identity's watcher failed: %v", err)
				}
				for i := range watcherCount {
					expected := budgetName
					if i >= refusalCount {
						expected = "stall timeout"
					}
					if err := <-results; errs.GetCode(err) != pb.Code_OVERLOADED || !strings.Contains(fmt.Sprint(err), expected) {
						t.Errorf("got %v, expected OVERLOADED with %q", err, expected)
					}
				}
				close(streamsClosed)
				assertBudgetsUnused(t, s)
			})
		})
	}
}
