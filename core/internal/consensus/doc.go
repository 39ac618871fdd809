// Package consensus is the only user of hashicorp/raft and raft-boltdb. A Replica combines raft with
// wrappers of its transport, log store, stable store, snapshot store and FSM. Each item below gives an
// invariant, then the raft behaviour that requires it. Recheck them all when upgrading raft.
//
// Log and stable store:
//   - No entry is applied, announced as committed or reported to a new leader before it is synced
//     locally. Raft counts the leader's copy when StoreLogs returns, which here precedes the sync.
//     RestoreCommittedLogs stays off, because it would persist that early commit index.
//   - Only commands are synced asynchronously. Raft acts on configuration commits itself, and calls
//     StoreLogs from the one goroutine that changes its state.
//   - An entry is synced once, in the journal, and reaches Bolt later. raft-boltdb syncs twice per write.
//     DeleteRange first moves the journal's entries in its range to Bolt, so recovery cannot restore them.
//   - No request is handled until recovered entries are in Bolt. Raft acknowledges an entry that it
//     already has without storing it, and the previous process may not have synced it.
//   - A failed write is retried, not returned. Raft panics if it cannot save its term.
//   - A vote is one atomic write. Raft saves the term, then the candidate, and grants a repeated
//     request without comparing logs.
//   - An emptied directory gets a new server id. Raft lets an empty voter vote, which can lose commits.
//
// Transport:
//   - MaxRPCsInFlight is 1. Raft's pipeline deadlocks after a network partition.
//   - Only raft's main goroutine changes the term. Raft's heartbeat handler runs concurrently with it.
//   - Entries are retried in the transport. Raft backs off for up to 10 s after failures.
//   - The transport announces the last commit. Raft would do so only by polling at CommitTimeout.
//   - Applied entries are removed from requests. Raft rejects a previous entry that a snapshot replaced.
//   - Deadlines measure progress. Raft sets one deadline per call, and none for reading a snapshot.
//   - A handshake checks the cluster and the server id. Raft authenticates no peer.
//
// Leadership:
//   - Leadership is keyed by term and starts with a barrier. LeaderCh drops values and fires before
//     the FSM is current.
//   - Only a commit or ConfirmLeadership proves leadership. VerifyLeader counts non-voters and replies to
//     earlier requests.
//   - A leader with a disk fault or without commits disconnects. Raft's heartbeats would continue.
//   - No wait on a commit or a configuration change is unbounded. Futures may never complete.
//   - Leadership is transferred only before exit. After an interrupted transfer, raft can reject
//     writes in later terms.
//
// Snapshots:
//   - Failed and superseded snapshots are deleted. Raft keeps a failed snapshot, and treats a
//     superseded snapshot as the latest.
//   - No trailing entries are kept behind an installed snapshot. Raft would keep uncommitted entries.
//   - The FSM implements StoreConfiguration. Raft otherwise refuses a snapshot after a membership change.
package consensus
