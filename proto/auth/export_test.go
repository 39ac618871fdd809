package auth

// The tests are in package auth_test, because they import package pki, which imports auth.

const ReloadInterval = reloadInterval

var (
	ParseURI        = parseURI
	ParseGossipKeys = parseGossipKeys
)

// FillHandshakeSlots acquires every handshake slot.
func (c *Credentials) FillHandshakeSlots() (release func()) {
	for range cap(c.handshakeSlots) {
		c.handshakeSlots <- struct{}{}
	}
	return func() {
		for range cap(c.handshakeSlots) {
			<-c.handshakeSlots
		}
	}
}

func (c *Credentials) GetMonitorState() (openCount int, isScheduled bool) {
	c.connections.mu.Lock()
	defer c.connections.mu.Unlock()
	return len(c.connections.open), c.connections.isScheduled
}
