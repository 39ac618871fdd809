package client

import (
	"context"
	"iter"
	"sync/atomic"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/keyhash"
)

// Router maps keys to their owners from a table in memory. The table may be stale,
// so a worker must check that it still owns the partition of each request.
type Router struct {
	table   atomic.Pointer[routingTable]
	cancel  context.CancelFunc
	stopped chan struct{}
}

// Router returns a router for a fenced group, once it has the current owners.
// ctx bounds only that wait. The router runs until Router.Close or Client.Close.
func (c *Client) Router(ctx context.Context, group string) (*Router, error) {
	return c.newRouter(ctx, group, pb.Mode_FENCED)
}

// TolerantRouter is Router for a tolerant group.
func (c *Client) TolerantRouter(ctx context.Context, group string) (*Router, error) {
	return c.newRouter(ctx, group, pb.Mode_TOLERANT)
}

func (c *Client) newRouter(ctx context.Context, group string, mode pb.Mode) (*Router, error) {
	r := &Router{stopped: make(chan struct{})}
	r.table.Store(&routingTable{isStale: true, replaced: make(chan struct{})})
	watchContext, unregister, err := c.registerCall(context.Background())
	if err != nil {
		return nil, err
	}
	watchContext, r.cancel = context.WithCancel(watchContext)
	firstResult := make(chan error, 1)
	go func() {
		defer unregister()
		defer close(r.stopped)
		reportResult := func(err error) {
			select {
			case firstResult <- err:
			default:
			}
		}
		err := c.watchTopic(watchContext, &pb.WatchRequest{Group: group, Mode: mode}, func(source *assignment.Table, parts []*pb.Update, _ bool) bool {
			if parts == nil {
				r.markStale()
			} else {
				r.publishTable(r.table.Load().applyUpdate(source, parts))
			}
			reportResult(nil)
			return true
		})
		r.markStale()
		reportResult(err)
	}()
	select {
	case err = <-firstResult:
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	if err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

func (r *Router) publishTable(table *routingTable) {
	table.replaced = make(chan struct{})
	close(r.table.Swap(table).replaced)
}

func (r *Router) markStale() {
	table := *r.table.Load()
	table.isStale = true
	r.publishTable(&table)
}

// Locate returns the partition that a key belongs to, and its owner. In a named group, key is the
// partition's name. It takes no lock, allocates nothing and uses no network. While there is no such
// group or name, the partition is -1.
func (r *Router) Locate(key string) Owner { return r.table.Load().findRoute(key).owner }

// LocateStandby is Locate for the standby of the key's partition.
func (r *Router) LocateStandby(key string) Standby { return r.table.Load().findRoute(key).standby }

// Named reports whether the group exists and has named partitions.
func (r *Router) Named() bool { return r.table.Load().isNamed() }

// Owners yields the owner of every partition, in index order, from one revision of the table.
func (r *Router) Owners() iter.Seq[Owner] {
	return func(yield func(Owner) bool) {
		table := r.table.Load()
		for p := range table.rowCount {
			if owner := table.getRoute(p).owner; (owner.Name != "" || !table.isNamed()) && !yield(owner) {
				return
			}
		}
	}
}

// Changed returns a channel that is closed at the next update of the table. To miss no update, call it
// before Locate.
func (r *Router) Changed() <-chan struct{} { return r.table.Load().replaced }

// Stale reports whether the router is disconnected from the authority. Locate then
// uses the last table received.
func (r *Router) Stale() bool { return r.table.Load().isStale }

// Close stops updating the table, and waits for the watch to end. It is idempotent.
func (r *Router) Close() {
	r.cancel()
	<-r.stopped
}

// PartitionOf returns the partition that a key belongs to: its xxhash64, with
// seed 0, modulo the partition count.
func PartitionOf(key string, partitionCount int) int {
	return keyhash.FindPartition(key, partitionCount)
}
