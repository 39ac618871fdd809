package consensus

import (
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

const (
	// commitNoticeDelay is how long after its last entry a follower learns that the entry is committed. It
	// exceeds the 100 ms between batches of renewals, each of which announces the previous one.
	commitNoticeDelay = 120 * time.Millisecond
	// idleReplicationInterval is raft's CommitTimeout. Raft sends an empty request after one to two of
	// these, which is within leaderContactTimeout even if packet loss stalls the heartbeats' connection.
	idleReplicationInterval = 400 * time.Millisecond
)

// followerProgress is what one follower has acknowledged in term.
type followerProgress struct {
	server                raft.Server
	term                  uint64
	matchIndex, matchTerm uint64 // the last entry that is known to match the leader's
	commitIndex           uint64
}

// newFollowerProgress returns the progress of a follower that has accepted request.
func newFollowerProgress(server raft.Server, request *raft.AppendEntriesRequest) followerProgress {
	p := followerProgress{server: server, term: request.Term, matchIndex: request.PrevLogEntry, matchTerm: request.PrevLogTerm}
	if count := len(request.Entries); count > 0 {
		p.matchIndex, p.matchTerm = request.Entries[count-1].Index, request.Entries[count-1].Term
	}
	p.commitIndex = min(request.LeaderCommitIndex, p.matchIndex)
	return p
}

// commitNotifier sends the commit index to one follower when no further entry carries it. Raft does that
// only by polling, and a short CommitTimeout would wake every idle core.
type commitNotifier struct {
	timer *time.Timer

	mu       sync.Mutex
	progress followerProgress
}

// updateProgress applies update, and runs the timer while the follower has entries that it cannot apply.
func (n *commitNotifier) updateProgress(update func(*followerProgress)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	update(&n.progress)
	if n.progress.commitIndex < n.progress.matchIndex {
		n.timer.Reset(commitNoticeDelay)
	} else {
		n.timer.Stop()
	}
}

func (n *commitNotifier) getProgress() followerProgress {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.progress
}

// getNotifier returns id's notifier, which runs until the transport closes.
func (t *Transport) getNotifier(id raft.ServerID) *commitNotifier {
	stored, found := t.notifiers.Load(id)
	if !found {
		created := &commitNotifier{timer: time.NewTimer(commitNoticeDelay)}
		if stored, found = t.notifiers.LoadOrStore(id, created); !found {
			t.stream.workers.Go(func() { t.runNotifier(created) })
		}
	}
	return stored.(*commitNotifier)
}

// recordAcceptance records that server has accepted a request other than a heartbeat.
func (t *Transport) recordAcceptance(server raft.Server, request *raft.AppendEntriesRequest) {
	t.getNotifier(server.ID).updateProgress(func(p *followerProgress) { *p = newFollowerProgress(server, request) })
}

// sendAppendEntries is one call, with redials. A broken connection may mean that the follower has
// restarted, and so has lost its commit index.
func (t *Transport) sendAppendEntries(server raft.Server, request *raft.AppendEntriesRequest, response *raft.AppendEntriesResponse) error {
	return callWithRedial(func() error {
		err := t.NetworkTransport.AppendEntries(server.ID, server.Address, request, response)
		if err != nil {
			if stored, found := t.notifiers.Load(server.ID); found {
				stored.(*commitNotifier).updateProgress(func(p *followerProgress) { p.commitIndex = 0 })
			}
			t.CallFailed.notify()
		}
		return err
	})
}

func (t *Transport) runNotifier(n *commitNotifier) {
	for {
		select {
		case <-n.timer.C:
			t.sendCommitNotice(n)
		case <-t.ctx.Done():
			return
		}
	}
}

func (t *Transport) sendCommitNotice(n *commitNotifier) {
	sent, server := n.getProgress(), t.raft.Load()
	if server == nil {
		return
	}
	// The term is checked after the commit index is read. A later leader's commit index would make the
	// follower apply entries that were replaced.
	commitIndex := t.options.Log.getDurableIndex(min(server.CommitIndex(), sent.matchIndex))
	if !t.isReplicatingTo(sent.term, sent.server.ID) {
		return
	}
	request := raft.AppendEntriesRequest{
		RPCHeader: t.buildHeader(), Term: sent.term, PrevLogEntry: sent.matchIndex, PrevLogTerm: sent.matchTerm, LeaderCommitIndex: commitIndex,
	}
	var response raft.AppendEntriesResponse
	// A failed call restarts the timer. Raft's next request handles a rejection.
	if t.sendAppendEntries(sent.server, &request, &response) == nil && response.Success {
		n.updateProgress(func(p *followerProgress) {
			if p.term == sent.term {
				p.commitIndex = max(p.commitIndex, commitIndex)
			}
		})
	}
}
