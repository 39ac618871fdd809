package membership

import (
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/edge/internal/election"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

const (
	// defaultSnapshotBytesPerSecond counts bytes before compression, and is also the burst.
	defaultSnapshotBytesPerSecond = 200 << 20
	maxAdmissionDelay             = 30 * time.Second
)

// snapshotBudget limits the rate at which the leader admits edges that need the whole roster. Without
// it, thousands of joins delay the heartbeats, and each follower that times out needs the roster again.
type snapshotBudget struct {
	limiter *rate.Limiter

	mu          sync.Mutex
	memberCount int
	memberBytes int // the mean
	queuedCount int
}

func newSnapshotBudget(bytesPerSecond int) *snapshotBudget {
	return &snapshotBudget{limiter: rate.NewLimiter(rate.Limit(bytesPerSecond), bytesPerSecond)}
}

func (b *snapshotBudget) recordRoster(roster election.Roster) {
	totalBytes := 0
	for _, m := range roster.Members() {
		totalBytes += m.EstimateBytes()
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.memberCount, b.memberBytes = len(roster.Members()), totalBytes/len(roster.Members())
}

// reserve charges for one snapshot, which will also list the edges that are queued before it. The
// caller must call release when it stops waiting.
func (b *snapshotBudget) reserve() *rate.Reservation {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queuedCount++
	return b.limiter.ReserveN(time.Now(), min((b.memberCount+b.queuedCount)*b.memberBytes, b.limiter.Burst()))
}

func (b *snapshotBudget) release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queuedCount--
}

// waitForSnapshotBudget tells the follower how long it must wait, if at all, and waits.
func (l *leaderState) waitForSnapshotBudget(stream pb.Peer_FollowServer) (err error) {
	reservation := l.snapshots.reserve()
	defer l.snapshots.release()
	defer func() {
		if err != nil {
			reservation.Cancel()
		}
	}()
	delay := reservation.Delay()
	if delay == 0 {
		return nil
	}
	if delay > maxAdmissionDelay {
		return fmt.Errorf("the admission queue is %v long, above the limit of %v", delay, maxAdmissionDelay)
	}
	if err := stream.Send(&pb.FollowResponse{Body: &pb.FollowResponse_Queued_{Queued: &pb.FollowResponse_Queued{Delay: durationpb.New(delay)}}}); err != nil {
		return err
	}
	select {
	case <-time.After(delay):
		return nil
	case <-stream.Context().Done():
		return stream.Context().Err()
	case <-l.ctx.Done():
		return errNoLeader
	}
}
