package fanout

import (
	"context"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/doyen/doyen/proto/budget"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
	"github.com/doyen/doyen/proto/watch"
)

// The approximate size of one row of a revision: in memory, encoded as an Update, and encoded as an
// Owner in JSON.
const (
	rowMemoryBytes = 32
	updateRowBytes = 16
	ownerRowBytes  = 128
)

// cacheKey is the tenant of all cached encodings, which limits them to four ninths of the snapshot
// budget. An encoding that does not fit is not cached.
var cacheKey = budget.NewKey("\x00encodings", 0)

type revisionKey struct {
	firstPart *pb.Update
	isOwners  bool
}

// sharedRevision caches the messages of one revision while any watcher is sending them.
type sharedRevision struct {
	messages    []cachedMessage
	cachedBytes atomic.Int64

	// Guarded by Server.mu.
	watcherCount int
	chargedKey   budget.Key // the first watcher's
	chargedBytes int
}

type cachedMessage struct {
	mu        sync.Mutex // held while encoding, so that concurrent watchers wait for one result
	encodings [transport.EncodingCount][]byte
}

// SendUpdates sends the parts of one revision or heartbeat.
func (w *Watcher) SendUpdates(ctx context.Context, parts []*pb.Update) error {
	weight := watch.ComputeWeight(parts)
	if weight < watch.LargeRevisionWeight {
		for _, update := range parts {
			if err := w.Send(update); err != nil {
				return err
			}
		}
		return nil
	}
	return w.sendShared(revisionKey{parts[0], false}, weight, len(parts), func(i int) proto.Message { return parts[i] }, func(i int) error {
		// The whole revision is charged first. If watchers took turns by message, the gaps between one
		// watcher's messages could exceed watch.StaleTimeout, and no watcher would finish.
		if i > 0 {
			return nil
		}
		return w.server.pacer.acquireBytes(ctx, weight*updateRowBytes)
	})
}

// SendOwners sends a revision as messageCount messages of owner rows. buildMessage must return the same
// messages for every watcher of parts.
func (w *Watcher) SendOwners(ctx context.Context, parts []*pb.Update, messageCount int, buildMessage func(index int) proto.Message) error {
	weight := watch.ComputeWeight(parts)
	return w.sendShared(revisionKey{parts[0], true}, weight, messageCount, buildMessage, func(int) error {
		if weight < watch.LargeRevisionWeight {
			return nil
		}
		return w.server.pacer.acquireBytes(ctx, weight*ownerRowBytes/messageCount)
	})
}

func (w *Watcher) sendShared(key revisionKey, weight, messageCount int, buildMessage func(index int) proto.Message, waitForTurn func(index int) error) error {
	revision, err := w.server.acquireRevision(key, w.key, weight, messageCount)
	if err != nil {
		return err
	}
	defer w.server.releaseRevision(key)
	for i := range messageCount {
		if err := waitForTurn(i); err != nil {
			return err
		}
		if err := w.Send(&sharedMessage{w.server, revision, i, buildMessage}); err != nil {
			return err
		}
	}
	return nil
}

// acquireRevision charges a large snapshot to its first watcher, because watchers keep it in memory
// after the feed has replaced it. A feed's backlog already holds any other revision.
func (s *Server) acquireRevision(key revisionKey, watcherKey budget.Key, weight, messageCount int) (*sharedRevision, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	revision := s.revisions[key]
	if revision == nil {
		revision = &sharedRevision{messages: make([]cachedMessage, messageCount), chargedKey: watcherKey}
		if key.firstPart.Snapshot && weight >= watch.LargeRevisionWeight {
			revision.chargedBytes = weight * rowMemoryBytes
			if !s.snapshotBudget.TryAcquire(watcherKey, revision.chargedBytes, 1) {
				return nil, s.snapshotBudget.RecordRejection()
			}
		}
		s.revisions[key] = revision
	}
	revision.watcherCount++
	return revision, nil
}

func (s *Server) releaseRevision(key revisionKey) {
	s.mu.Lock()
	defer s.mu.Unlock()
	revision := s.revisions[key]
	revision.watcherCount--
	if revision.watcherCount == 0 {
		delete(s.revisions, key)
		s.snapshotBudget.Release(revision.chargedKey, revision.chargedBytes)
		s.snapshotBudget.Release(cacheKey, int(revision.cachedBytes.Load()))
	}
}

// sharedMessage is a transport.SharedMessage. It is valid only until the send returns.
type sharedMessage struct {
	server       *Server
	revision     *sharedRevision
	index        int
	buildMessage func(index int) proto.Message
}

func (m *sharedMessage) Encode(encoding transport.Encoding, marshal func(proto.Message) ([]byte, error)) ([]byte, error) {
	cached := &m.revision.messages[m.index]
	cached.mu.Lock()
	defer cached.mu.Unlock()
	if data := cached.encodings[encoding]; data != nil {
		return data, nil
	}
	_ = m.server.encoders.Acquire(context.Background(), 1) // fails only if the context ends
	defer m.server.encoders.Release(1)
	data, err := marshal(m.buildMessage(m.index))
	if err == nil && m.server.snapshotBudget.TryAcquire(cacheKey, cap(data), 1) {
		cached.encodings[encoding] = data
		m.revision.cachedBytes.Add(int64(cap(data)))
	}
	return data, err
}
