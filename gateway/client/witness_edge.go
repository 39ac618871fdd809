package client

import (
	"context"
	"runtime"
	"sync"
	"time"

	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/retry"
	"github.com/doyen/doyen/proto/transport"
)

// edgeWitness is the state of Config.Witness. The appointment has a connection of its own, and its token
// covers every session of the client, so it does not depend on the gateway that a session uses.
type edgeWitness struct {
	startOnce   sync.Once
	firstResult chan error // receives the outcome of the first attempt
}

// resolveWitness validates cfg.Witness, and fills in the fields that default from it.
func (cfg *Config) resolveWitness() error {
	if cfg.Witness == "" {
		return nil
	}
	addrs, err := transport.ParseGatewayAddresses([]string{cfg.Witness})
	switch {
	case err != nil || len(addrs) != 1 || !transport.IsSocket(addrs[0]):
		return errs.New(pb.Code_INVALID, "the witness %q is not one socket address; write the path of an edge's --socket like unix:///run/doyen/edge.sock", cfg.Witness)
	case runtime.GOOS != "linux":
		return errs.New(pb.Code_INVALID, "an edge can be a witness only on Linux, and this is %s; leave Config.Witness empty", runtime.GOOS)
	}
	cfg.Witness = addrs[0]
	if len(cfg.Gateways) == 0 {
		cfg.Gateways = addrs
	}
	if cfg.WitnessToken == (WitnessToken{}) {
		cfg.WitnessToken = NewWitnessToken()
	}
	return nil
}

// startWitness starts appointing Config.Witness, if it is set. It is idempotent.
func (c *Client) startWitness() {
	if c.cfg.Witness != "" {
		c.witness.startOnce.Do(func() {
			c.witness.firstResult = make(chan error, 1)
			c.goroutines.Go(c.maintainAppointment)
		})
	}
}

// waitForWitness waits for the first attempt to appoint Config.Witness, and returns a permanent refusal.
func (c *Client) waitForWitness(ctx context.Context) error {
	if c.cfg.Witness == "" {
		return nil
	}
	c.startWitness()
	select {
	case err := <-c.witness.firstResult:
		if errs.IsTransient(err) {
			return nil
		}
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// maintainAppointment appoints the edge again whenever the call ends, as after the edge's restart. It
// logs once for each interval with no witness.
func (c *Client) maintainAppointment() {
	var backoff retry.Backoff
	var firstResult sync.Once
	for isLogged := false; ; {
		err := c.appointEdge(func() {
			firstResult.Do(func() { c.witness.firstResult <- nil })
			backoff, isLogged = retry.Backoff{}, false
		})
		if !isLogged && c.ctx.Err() == nil {
			c.cfg.Logger.Warn("doyen: this process has no witness, so its leases would wait for their TTL after a crash", "witness", c.cfg.Witness, "cause", err)
			isLogged = true
		}
		firstResult.Do(func() { c.witness.firstResult <- err })
		if !leasetime.Sleep(c.ctx, backoff.NextDelay()) {
			return
		}
	}
}

// appointEdge calls onConfirmed once the edge watches this process, and returns why the appointment ended.
func (c *Client) appointEdge(onConfirmed func()) error {
	conn, socketName, err := c.gateways.endpoint.ConnectAsProcess(c.cfg.Witness, auth.Edge)
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	timeout := time.AfterFunc(c.cfg.Timeout, cancel)
	stream, err := pb.NewGatewayClient(conn).AppointWitness(ctx, &pb.AppointWitnessRequest{Token: c.cfg.WitnessToken[:], SocketName: socketName})
	if err == nil {
		_, err = stream.Recv()
	}
	if !timeout.Stop() {
		return errs.New(pb.Code_UNAVAILABLE, "the edge did not answer within %v; check that it is running", c.cfg.Timeout)
	}
	if err == nil {
		onConfirmed()
		_, err = stream.Recv()
	}
	return errs.FromRPC(err)
}
