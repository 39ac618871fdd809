package batch

import (
	"cmp"
	"slices"
	"sync"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/resource"
)

// Outbox holds the replies that one stream has yet to send.
type Outbox struct {
	*Queue[*pb.Reply]
	onOverflow func()
	sendMutex  sync.Mutex // orders an overflow before every later reply
	isClosed   bool

	// Only the Router accesses these fields.
	staged      []*pb.Reply
	stagedFlows []Flow // the flow of each element of staged
	sessions    map[resource.SessionID]bool
	isRemoved   bool
}

// NewOutbox returns an empty outbox. On overflow it discards all queued and later replies, and calls
// onOverflow, which must end the stream so that the receiver reconnects.
func NewOutbox(quota Quota, onOverflow func()) *Outbox {
	return &Outbox{Queue: New(quota, estimateReplySize), onOverflow: onOverflow}
}

// maxEmptyReplyBytes is the maximum encoded size of a reply with no body, the common case.
const maxEmptyReplyBytes = 46

func estimateReplySize(r *pb.Reply) int {
	if r.Body == nil && len(r.Revoked) == 0 {
		return maxEmptyReplyBytes
	}
	return r.SizeVT()
}

// SendReply enqueues a reply to c without staging it. It precedes the session's later replies.
func (o *Outbox) SendReply(c *pb.Command, reply *pb.Reply) {
	o.enqueueReplies([]*pb.Reply{reply}, func(int) Flow { return getReplyFlow(c) })
}

func (o *Outbox) enqueueReplies(replies []*pb.Reply, getFlow func(int) Flow) {
	o.sendMutex.Lock()
	defer o.sendMutex.Unlock()
	if !o.isClosed && !o.PutFair(replies, getFlow) {
		o.isClosed = true
		o.Queue.Close()
		o.onOverflow()
	}
}

// Close discards all queued and later replies, and releases their quota.
func (o *Outbox) Close() {
	o.sendMutex.Lock()
	defer o.sendMutex.Unlock()
	o.isClosed = true
	o.Queue.Close()
}

// getReplyFlow gives renewals a tenant of their own, so that their replies never wait for a backlog.
func getReplyFlow(c *pb.Command) Flow {
	if c.GetRenew() != nil {
		return Flow{Tenant: 1}
	}
	return Flow{ID: cmp.Or(c.GetSession(), c.GetKey())}
}

// Router routes one ordered sequence of replies and notifications to outboxes. Each session's stay in
// order, except the replies to its renewals. It is not safe for concurrent use.
type Router struct {
	subscribers     map[resource.SessionID][]*Outbox // by session
	pendingOutboxes []*Outbox
}

// StageReply stages a reply to c. The last reply of a complete replay also subscribes outbox to the
// session, so notifications follow it with no gap. Other subscribers remain, so a delayed Attach on an
// old stream cannot redirect a session's notifications.
func (r *Router) StageReply(outbox *Outbox, c *pb.Command, reply *pb.Reply) {
	if outbox == nil || outbox.isRemoved {
		return
	}
	r.appendStaged(outbox, getReplyFlow(c), reply)
	session := resource.SessionID(c.GetSession())
	if c.GetAttach() == nil || reply.Body != nil || reply.Truncated || outbox.sessions[session] {
		return
	}
	if r.subscribers == nil {
		r.subscribers = map[resource.SessionID][]*Outbox{}
	}
	if outbox.sessions == nil {
		outbox.sessions = map[resource.SessionID]bool{}
	}
	r.subscribers[session], outbox.sessions[session] = append(r.subscribers[session], outbox), true
}

// StageNotification stages a notification for its session's subscribers. An error notification also removes
// the subscriptions.
func (r *Router) StageNotification(notification *pb.Reply) {
	session, isFinal := resource.SessionID(notification.Session), notification.GetError() != nil
	for _, outbox := range r.subscribers[session] {
		r.appendStaged(outbox, Flow{ID: notification.Session}, notification)
		if isFinal {
			delete(outbox.sessions, session)
		}
	}
	if isFinal {
		delete(r.subscribers, session)
	}
}

func (r *Router) appendStaged(outbox *Outbox, flow Flow, reply *pb.Reply) {
	if len(outbox.staged) == 0 {
		r.pendingOutboxes = append(r.pendingOutboxes, outbox)
	}
	outbox.staged, outbox.stagedFlows = append(outbox.staged, reply), append(outbox.stagedFlows, flow)
}

// Flush enqueues each outbox's staged replies as one batch.
func (r *Router) Flush() {
	for _, outbox := range r.pendingOutboxes {
		outbox.enqueueReplies(outbox.staged, func(i int) Flow { return outbox.stagedFlows[i] })
		clear(outbox.staged)
		outbox.staged, outbox.stagedFlows = outbox.staged[:0], outbox.stagedFlows[:0]
	}
	clear(r.pendingOutboxes)
	r.pendingOutboxes = r.pendingOutboxes[:0]
}

// RemoveOutbox unsubscribes and closes an outbox whose stream has ended.
func (r *Router) RemoveOutbox(removed *Outbox) {
	removed.isRemoved = true
	removed.Close()
	for session := range removed.sessions {
		r.subscribers[session] = slices.DeleteFunc(r.subscribers[session], func(o *Outbox) bool { return o == removed })
		if len(r.subscribers[session]) == 0 {
			delete(r.subscribers, session)
		}
	}
}
