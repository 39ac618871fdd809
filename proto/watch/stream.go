package watch

import (
	"context"
	"time"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

// An authority sends a heartbeat every HeartbeatInterval. A watch that receives nothing for
// StaleTimeout fails.
const (
	HeartbeatInterval = time.Second
	StaleTimeout      = 2500 * time.Millisecond
)

// maxParts bounds the messages in one revision, far above what the largest group needs.
const maxParts = 1024

// Stream is the receiving end of a watch.
type Stream interface {
	Recv() (*pb.Update, error)
}

// ReadStream opens one stream and passes each complete revision to onRevision, until the stream fails
// or is idle for StaleTimeout. Time spent in onRevision does not count toward the timeout.
func ReadStream(ctx context.Context, openStream func(context.Context) (Stream, error), onRevision func([]*pb.Update) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	staleTimer := time.AfterFunc(StaleTimeout, func() {
		cancel(errs.New(pb.Code_UNAVAILABLE, "the watch received nothing from its authority for %v; check `doyen status`", StaleTimeout))
	})
	defer staleTimer.Stop()

	stream, err := openStream(ctx)
	var parts []*pb.Update
	for err == nil {
		var u *pb.Update
		if u, err = stream.Recv(); err != nil {
			break
		}
		staleTimer.Stop()
		parts = append(parts, u)
		if len(parts) > maxParts {
			return assignment.ErrMalformed
		}
		if !u.More {
			if err := onRevision(parts); err != nil {
				return err
			}
			parts = nil
		}
		staleTimer.Reset(StaleTimeout)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return errs.FromRPC(err)
}
