package watch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

type lockFeed struct {
	Feed
	t *testing.T
}

func (f *lockFeed) publishUpdates(parts []*pb.Update) {
	if err := f.Publish(parts); err != nil {
		f.t.Fatal(err)
	}
}

func (f *lockFeed) publishSnapshot(incarnation string, revision uint64) {
	f.publishUpdates((&assignment.Table{Incarnation: incarnation, Revision: revision, Lock: new(pb.Lock)}).EncodeSnapshot())
}

func (f *lockFeed) publishChange(revision uint64) {
	f.publishUpdates(assignment.EncodeLockDiff(revision, []*pb.Lock{{Epoch: revision}}))
}

// startWatcher starts a watcher, and returns a function that asserts the updates received since its last
// call.
func (f *lockFeed) startWatcher(incarnation string, revision uint64) func(expected ...string) {
	sent := make(chan string, minBacklogWeight)
	go func() {
		_ = f.ServeWatcher(f.t.Context(), &pb.WatchRequest{Incarnation: incarnation, Revision: revision}, Subscriber{OnRevision: func(parts []*pb.Update) error {
			u, kind := parts[0], "change"
			if u.Snapshot {
				kind = "snapshot"
			} else if u.Beat {
				kind = "beat"
			}
			sent <- fmt.Sprint(kind, " ", u.Revision)
			return nil
		}})
	}()
	return func(expected ...string) {
		f.t.Helper()
		var got []string
		synctest.Wait()
		for len(sent) > 0 {
			got = append(got, <-sent)
		}
		if !slices.Equal(got, expected) {
			f.t.Errorf("got %v, expected %v", got, expected)
		}
	}
}

func TestFeedResumesFromWatcherRevision(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := &lockFeed{t: t}
		f.publishSnapshot("one", 10)
		f.publishChange(12)
		f.publishChange(14)
		f.startWatcher("", 0)("snapshot 14")
		f.startWatcher("other", 12)("snapshot 14")
		f.startWatcher("one", 9)("snapshot 14")
		f.startWatcher("one", 10)("change 12", "change 14")
		f.startWatcher("one", 13)("change 14")
		f.startWatcher("one", 14)("beat 14")

		expectAhead := f.startWatcher("one", 16)
		expectAhead()
		f.publishChange(16)
		expectAhead("beat 16")
		f.publishChange(17)
		expectAhead("change 17")
		f.publishSnapshot("two", 3)
		expectAhead("snapshot 3")
	})
}

func TestFeedBacklogIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := &lockFeed{t: t}
		f.publishSnapshot("one", 0)
		for revision := range uint64(5000) {
			f.publishChange(revision + 1)
		}
		f.startWatcher("one", 5000-minBacklogWeight)("snapshot 5000")
		f.startWatcher("one", 4999)("change 5000")
	})
}

func TestFeedSuspendedSendsNoUpdates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := &lockFeed{t: t}
		f.publishSnapshot("one", 1)
		f.Suspend()
		expectNew, expectResumed := f.startWatcher("", 0), f.startWatcher("one", 1)
		expectNew()
		expectResumed()
		f.publishUpdates(NewHeartbeat(2))
		expectNew("snapshot 2")
		expectResumed("beat 2")
	})
}

// fakeStream is a Stream that returns one update per second, and then blocks.
type fakeStream struct {
	ctx     context.Context
	updates []*pb.Update
}

func (s *fakeStream) openStream(ctx context.Context) (Stream, error) {
	s.ctx = ctx
	return s, nil
}

func (s *fakeStream) Recv() (*pb.Update, error) {
	if len(s.updates) == 0 || s.ctx.Err() != nil {
		<-s.ctx.Done()
		return nil, s.ctx.Err()
	}
	time.Sleep(HeartbeatInterval)
	u := s.updates[0]
	s.updates = s.updates[1:]
	return u, nil
}

func TestReadStreamDeliversCompleteRevisionsUntilTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, startTime := &fakeStream{updates: []*pb.Update{{More: true}, {}, {Beat: true}, {More: true}}}, time.Now()
		var partCounts []int
		err := ReadStream(t.Context(), s.openStream, func(parts []*pb.Update) error {
			partCounts = append(partCounts, len(parts))
			time.Sleep(time.Minute)
			return nil
		})
		if errs.GetCode(err) != pb.Code_UNAVAILABLE || !slices.Equal(partCounts, []int{2, 1}) || time.Since(startTime) != 2*time.Minute+4*HeartbeatInterval+StaleTimeout {
			t.Errorf("received %v, and ended after %v with %v", partCounts, time.Since(startTime), err)
		}
	})
}

func TestReadStreamRejectsUnterminatedRevision(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &fakeStream{updates: slices.Repeat([]*pb.Update{{More: true}}, 2*maxParts)}
		if err := ReadStream(t.Context(), s.openStream, func([]*pb.Update) error { return io.EOF }); !errors.Is(err, assignment.ErrMalformed) {
			t.Error(err)
		}
	})
}

func TestFeedLongBacklogIsReadInBatches(t *testing.T) {
	f := &lockFeed{t: t}
	f.publishUpdates((&assignment.Table{Incarnation: "one", Group: &pb.Group{Spec: &pb.GroupSpec{Partitions: 10_000}}}).EncodeSnapshot())
	const revisionCount = 3 * LargeRevisionWeight
	for revision := range uint64(revisionCount) {
		f.publishUpdates([]*pb.Update{{Revision: revision + 1}})
	}
	cursor := Cursor{incarnation: "one"}
	for lastRevision := uint64(0); lastRevision < revisionCount; lastRevision += LargeRevisionWeight {
		changes, _, _ := f.ReadChanges(&cursor)
		if len(changes) != LargeRevisionWeight || changes[0][0].Revision != lastRevision+1 {
			t.Fatalf("got %d revisions after %d, expected the next %d", len(changes), lastRevision, LargeRevisionWeight)
		}
	}
}

func TestWatchersOfChangingTableShareSnapshots(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := &lockFeed{t: t}
		f.publishUpdates((&assignment.Table{Incarnation: "one", Group: &pb.Group{Spec: &pb.GroupSpec{Partitions: 100_000}}}).EncodeSnapshot())
		const watcherCount = 100
		snapshots := make(chan *pb.Update, watcherCount)
		for revision := range uint64(watcherCount) {
			f.publishUpdates([]*pb.Update{{Revision: revision + 1}})
			go func() {
				_ = f.ServeWatcher(t.Context(), new(pb.WatchRequest), Subscriber{ThrottleSnapshots: true, OnRevision: func(parts []*pb.Update) error {
					snapshots <- parts[0]
					return io.EOF
				}})
			}()
			time.Sleep(7 * time.Millisecond)
		}
		distinct := map[*pb.Update]bool{}
		for range watcherCount {
			distinct[<-snapshots] = true
		}
		if len(distinct) > 4 {
			t.Errorf("got %d snapshots in 700ms, expected one per 250ms", len(distinct))
		}
	})
}
