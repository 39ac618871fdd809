package client

import "time"

// Heartbeat reports that the handler is making progress, which restarts Group.ProgressDeadline. It takes
// no lock and uses no network. Call it from the loop that does the work: a separate goroutine proves nothing.
func (p *partitionOwnership) Heartbeat() {
	p.lastHeartbeat.Store(int64(time.Since(p.driver.startTime)))
}

// startProgressTimer enforces Group.ProgressDeadline, if there is one, until stop is called.
func (p *partitionOwnership) startProgressTimer() (stop func()) {
	d, deadline := p.driver, p.worker.group.ProgressDeadline
	if deadline == 0 {
		return func() {}
	}
	p.Heartbeat()
	d.mu.Lock() // orders the assignment of timer before its use
	defer d.mu.Unlock()
	var timer *time.Timer
	timer = time.AfterFunc(deadline, func() {
		d.mu.Lock()
		defer d.flushAndUnlock()
		if delay := d.machine.CheckProgress(d.readClocks(), p.state, time.Duration(p.lastHeartbeat.Load()), deadline); delay > 0 {
			timer.Reset(delay)
		}
	})
	return func() { timer.Stop() }
}
