package client

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/doyen/doyen/integration/simnet"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

// dialCounter is a host that counts and fails every dial.
type dialCounter struct {
	transport.Host
	dialCount atomic.Int32
}

func (h *dialCounter) Dial(context.Context, string) (net.Conn, error) {
	h.dialCount.Add(1)
	return nil, errors.New("connection refused")
}

func TestDialThrottleDelaysOnlyNewClientsOfBusyProcessBeyondBurst(t *testing.T) {
	tryLock := func(ctx context.Context, c *Client) error {
		_, err := c.TryLock(ctx, "a")
		return err
	}
	newDial := func(holderTTL time.Duration) func(context.Context, *Client) error {
		return func(ctx context.Context, c *Client) error {
			ctx, cancel := context.WithTimeout(ctx, hedgedDialTimeout)
			defer cancel()
			_, err := c.gateways.dialHedged(ctx, pb.Mode_FENCED, "", holderTTL, func(error) bool { return true })
			return err
		}
	}
	for name, test := range map[string]struct {
		call          func(context.Context, *Client) error
		runQueueDelay time.Duration
		burst         int
		isThrottled   bool
	}{
		"first call":   {tryLock, time.Second, 0, true},
		"dial":         {newDial(0), time.Second, 0, true},
		"holder":       {newDial(5 * time.Second), time.Second, 0, false},
		"within burst": {tryLock, time.Second, 100, false},
		"idle process": {tryLock, maxRunQueueDelay, 0, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			host := &dialCounter{Host: simnet.New(1).Host("10.0.0.9")}
			c, err := New(Config{Gateways: []string{"10.0.0.1:7420", "10.0.0.2:7420"}, Host: host})
			if err != nil {
				t.Fatal(err)
			}
			c.gateways.throttle = dialThrottle{func() time.Duration { return test.runQueueDelay }, rate.NewLimiter(0, test.burst)}
			err = test.call(t.Context(), c)
			_ = c.Close() // c has no session
			if dialCount := host.dialCount.Load(); errors.Is(err, ErrOverloaded) != test.isThrottled || (dialCount == 0) != test.isThrottled {
				t.Errorf("%s: got %d dials and error %v; expected throttling: %v", name, dialCount, err, test.isThrottled)
			}
		})
	}
}
