package service

import (
	"cmp"
	"context"
	"time"

	"github.com/doyen/doyen/gateway/uplink"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/budget"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/fanout"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/retry"
	"github.com/doyen/doyen/proto/watch"
)

// watchRetryInterval is the delay before a failed upstream watch is reopened.
const watchRetryInterval = 50 * time.Millisecond

const watcherBudgetBytes = 192 << 20

// topic is the key of the watch cache.
type topic struct {
	upstream    *uplink.Uplink
	group, lock string
}

// runUpstreamWatch publishes t's updates to feed until ctx ends, and resumes by revision after each failure.
func runUpstreamWatch(ctx context.Context, t topic, feed *watch.Feed) {
	var backoff retry.Backoff
	for {
		// Subscribers detect a failure by the missing heartbeats.
		err := t.upstream.RunWatch(ctx, feed.BuildResumeRequest(t.group, t.lock, pb.Mode_MODE_UNSPECIFIED), feed.Publish)
		feed.Suspend()
		delay := watchRetryInterval
		if retry.IsOverloaded(err) {
			delay = backoff.NextDelay()
		} else {
			backoff = retry.Backoff{}
		}
		if !leasetime.Sleep(ctx, delay) {
			return
		}
	}
}

// ServeWatcher admits one of caller's watch streams, and calls run. See fanout.Server.Serve.
func (s *Service) ServeWatcher(ctx context.Context, caller auth.Caller, send func(any) error, run func(context.Context, *fanout.Watcher) error) error {
	return s.watchers.Serve(ctx, budget.NewConnectionKey(ctx, caller.Name), send, run)
}

// DropOnStall calls run for a stream that another budget admits. See fanout.Server.ServeAdmitted.
func (s *Service) DropOnStall(ctx context.Context, send func(any) error, run func(context.Context, *fanout.Watcher) error) error {
	return s.watchers.ServeAdmitted(ctx, budget.Key{}, send, run)
}

// Watch sends the updates of a group or a lock.
func (s *Service) Watch(ctx context.Context, caller auth.Caller, req *pb.WatchRequest, watcher *fanout.Watcher) error {
	return s.serveFeed(ctx, caller, req, watch.Subscriber{OnRevision: func(parts []*pb.Update) error { return watcher.SendUpdates(ctx, parts) }})
}

// serveFeed passes subscriber the updates of a group or a lock from this edge's cache.
func (s *Service) serveFeed(ctx context.Context, caller auth.Caller, req *pb.WatchRequest, subscriber watch.Subscriber) error {
	mode := req.Mode
	err := cmp.Or(limits.ValidateWatch(req), authorizeName(caller, req.Group+req.Lock))
	if err == nil && req.Group != "" {
		mode, err = s.resolveMode(ctx, caller, req.Group, mode)
	}
	if err != nil {
		return err
	}
	upstream, err := s.selectUplink(mode)
	if err != nil {
		return err
	}
	if err := upstream.CheckReachable(); err != nil {
		return err
	}
	feed, unsubscribe := s.watches.Subscribe(topic{upstream, req.Group, req.Lock})
	defer unsubscribe()
	subscriber.ThrottleSnapshots = true
	return feed.ServeWatcher(ctx, req, subscriber)
}
