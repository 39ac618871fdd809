package client

import (
	"context"
	"sync/atomic"
)

// Standby is the worker that inherits a partition if its owner fails. It is zero if there is none.
type Standby struct {
	Worker  string
	Address string // its Worker.Address
}

// Standby returns the partition's present standby, for an owner that replicates its state. A worker's
// first call starts a watch of the group, and ctx bounds the wait for it. Later calls read memory, and
// like a Router may lag.
func (p *partitionOwnership) Standby(ctx context.Context) (Standby, error) {
	router, err := p.worker.standbyRouter.getRouter(ctx, p.worker)
	if err != nil {
		return Standby{}, err
	}
	table := router.table.Load()
	if name := p.state.Grant.Name; name != "" {
		return table.findRoute(name).standby, nil
	}
	if p.state.Partition >= table.rowCount {
		return Standby{}, nil
	}
	return table.getRoute(p.state.Partition).standby, nil
}

// lazyRouter is a worker's Router, which starts on first use. Each Router copies the group's table, so
// concurrent first calls wait for one start.
type lazyRouter struct {
	router    atomic.Pointer[Router]
	startLock chan struct{} // has capacity 1; unlike a mutex, a wait for it can be cancelled
	isClosed  atomic.Bool
}

func (l *lazyRouter) getRouter(ctx context.Context, w *worker) (*Router, error) {
	if router := l.router.Load(); router != nil {
		return router, nil
	}
	select {
	case l.startLock <- struct{}{}:
		defer func() { <-l.startLock }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if router := l.router.Load(); router != nil {
		return router, nil
	}
	router, err := w.driver.client.newRouter(ctx, w.group.Name, w.driver.mode)
	if err != nil {
		return nil, err
	}
	l.router.Store(router)
	if l.isClosed.Load() { // the handler has outlived Work
		router.Close() // its last table remains readable
	}
	return router, nil
}

func (l *lazyRouter) close() {
	l.isClosed.Store(true)
	if router := l.router.Load(); router != nil {
		router.Close()
	}
}
