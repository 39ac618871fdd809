package routing

import (
	"cmp"
	"context"
	cryptorand "crypto/rand"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/leasetime"
)

const (
	// defaultTimeout exceeds the default hand-off timeout plus the default TTL.
	defaultTimeout = 30 * time.Second
	// unknownPartitionTimeout is how long a router may lag behind a new partition or group.
	unknownPartitionTimeout = 2 * time.Second
	minRetryDelay           = time.Millisecond
	maxRetryDelay           = 250 * time.Millisecond
)

// ErrNotDelivered matches the error of a call that a Sender stopped retrying. No handler ran it.
// If the group or the named partition does not exist, the error also matches client.ErrNotFound.
var ErrNotDelivered = errors.New("the call was not delivered")

var errRefused = errors.New("the receiver does not hold the partition")

// Locator finds the owner of a key. *client.Router implements it.
type Locator interface {
	Locate(key string) client.Owner
}

// Sender builds HTTP transports and gRPC connections that send each call to the Worker.Address,
// as host:port, of the owner of its key. See WithKey.
type Sender struct {
	Router Locator
	// Timeout limits the search for an owner that accepts a call; 30s by default. An earlier deadline
	// of the call's context applies too. Timeout does not limit a call that was accepted.
	Timeout time.Duration
}

// attempt is one transmission of a call.
type attempt struct {
	key, callID, address string
	deadline             time.Time // the end of Sender.Timeout
}

// deliverCall calls send for the current owner of key, until send reports that the call may have
// run, and returns that attempt's error. send sets isRetryable only if the call certainly did not run.
func (s Sender) deliverCall(ctx context.Context, key string, send func(attempt) (isRetryable bool, err error)) error {
	startTime := time.Now()
	current := attempt{key: key, callID: cryptorand.Text(), deadline: startTime.Add(cmp.Or(s.Timeout, defaultTimeout))}
	lastKnownTime := startTime
	for {
		owner := s.Router.Locate(key)
		var cause error
		switch {
		case owner.Partition < 0:
			cause = fmt.Errorf("the group or the partition was %w", client.ErrNotFound)
		case owner.Worker == "":
			cause = errors.New("its partition has no owner")
		case owner.Address == "":
			cause = fmt.Errorf("its owner %q has no Worker.Address", owner.Worker)
		default:
			current.address = owner.Address
			isRetryable, err := send(current)
			if !isRetryable {
				return err
			}
			cause = fmt.Errorf("its owner %q at %s: %w", owner.Worker, owner.Address, err)
		}
		if owner.Partition >= 0 {
			lastKnownTime = time.Now()
		}
		delay := computeRetryDelay(time.Since(startTime))
		if delay >= time.Until(current.deadline) || time.Since(lastKnownTime) >= unknownPartitionTimeout {
			return &deliveryError{key, time.Since(startTime), cause}
		}
		if !leasetime.Sleep(ctx, delay/2+rand.N(delay/2)) {
			return &deliveryError{key, time.Since(startTime), fmt.Errorf("%w: %w", cause, ctx.Err())}
		}
	}
}

// computeRetryDelay backs off exponentially, and adds at most half of elapsed to a call's latency.
func computeRetryDelay(elapsed time.Duration) time.Duration {
	return min(max(elapsed/2, minRetryDelay), maxRetryDelay)
}

// deliveryError is the error of a call that no handler ran. cause is the last attempt's failure.
type deliveryError struct {
	key     string
	elapsed time.Duration
	cause   error
}

func (e *deliveryError) Error() string {
	return fmt.Sprintf("routing: the call for key %q was not delivered in %v: %v", e.key, e.elapsed.Round(time.Millisecond), e.cause)
}

func (e *deliveryError) Unwrap() []error { return []error{ErrNotDelivered, e.cause} }

// GRPCStatus gives the error a code for status.Code.
func (e *deliveryError) GRPCStatus() *status.Status {
	code := status.FromContextError(e.cause).Code()
	if errors.Is(e.cause, client.ErrNotFound) {
		code = codes.NotFound
	} else if code == codes.Unknown {
		code = codes.Unavailable
	}
	return status.New(code, e.Error())
}
