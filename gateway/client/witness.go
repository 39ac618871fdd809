package client

import (
	"context"
	"crypto/rand"

	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/retry"
)

// WitnessToken is the capability to end the sessions of one process, and to do nothing else. It is a
// secret. Never give one token to the clients of two processes: a report ends the sessions of both.
type WitnessToken [command.WitnessTokenBytes]byte

// NewWitnessToken returns a random token.
func NewWitnessToken() (token WitnessToken) {
	_, _ = rand.Read(token[:]) // never returns an error
	return token
}

// computeHash returns nil for the zero token, which appoints no witness.
func (t WitnessToken) computeHash() []byte {
	if t == (WitnessToken{}) {
		return nil
	}
	return command.HashWitnessToken(t[:])
}

// ReportExit ends every session that a client with c's identity opened with token as its
// Config.WitnessToken. The leases and claims pass on at once, marked unclean.
//
// Call it only with proof that the holder has exited, together with every process that works under
// its leases. A closed connection or a missing PID is not proof. ReportExit is idempotent, and retries
// on other gateways until ctx ends or Config.TTL has passed.
func (c *Client) ReportExit(ctx context.Context, token WitnessToken) error {
	ctx, unregister, err := c.registerCall(ctx)
	if err != nil {
		return err
	}
	defer unregister()
	ctx, cancel := context.WithTimeout(ctx, c.cfg.TTL)
	defer cancel()
	for backoff := new(retry.Backoff); ; {
		_, err := callGateway(ctx, c, pb.GatewayClient.ReportExit, &pb.ReportExitRequest{Token: token[:]})
		if !errs.IsTransient(err) || !leasetime.Sleep(ctx, backoff.NextDelay()) {
			return err
		}
		_ = c.gateways.switchGateway(ctx, c.cfg.Timeout, c.Gateway()) // the next attempt returns the error
	}
}
