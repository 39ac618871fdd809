package budget

import (
	"github.com/doyen/doyen/proto/batch"
	"github.com/doyen/doyen/proto/command"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// priorityShares lets a flow use more of a budget for a higher priority.
var priorityShares = [...]Share{command.NewWork: 8, command.Finishing: 4, command.Renewal: 2}

// Reservation is memory acquired from a budget. The zero value is empty.
type Reservation struct {
	Key  Key
	Size int
}

// Releaser merges consecutive releases of one key, so that a frame of commands locks the budget a few
// times instead of once for each command. It is not safe for concurrent use.
type Releaser struct {
	Budget  *Budget
	pending Reservation
}

// Add releases reservation, at the next Flush at the latest.
func (r *Releaser) Add(reservation Reservation) {
	if reservation.Key != r.pending.Key {
		r.Flush()
	}
	r.pending = Reservation{reservation.Key, r.pending.Size + reservation.Size}
}

// Flush releases all that was added.
func (r *Releaser) Flush() {
	if r.pending.Size > 0 {
		r.Budget.Release(r.pending.Key, r.pending.Size)
		r.pending.Size = 0
	}
}

// TryAcquireCommand reserves the memory of c, a command of the given priority. Renewals count as
// a separate flow, so that a caller's other commands cannot cause their rejection.
func (b *Budget) TryAcquireCommand(key Key, c *pb.Command, priority command.Priority) (Reservation, bool) {
	if priority == command.Renewal {
		key.Flow = ^key.Flow
	}
	size := c.SizeVT() + batch.ItemMemoryBytes
	return Reservation{key, size}, b.TryAcquire(key, size, priorityShares[priority])
}

// GetQueueFlow returns the queue flow of key's commands.
func (key Key) GetQueueFlow() batch.Flow { return batch.Flow{Tenant: key.Tenant, ID: key.Flow} }

// Account is one flow's part of a budget. It implements batch.Quota.
type Account struct {
	Budget *Budget
	Key    Key
	Share  Share
}

// TryAcquire reserves size bytes, and reports whether they were within the flow's share.
func (a Account) TryAcquire(size int) bool { return a.Budget.TryAcquire(a.Key, size, a.Share) }

// Release returns size bytes.
func (a Account) Release(size int) { a.Budget.Release(a.Key, size) }
