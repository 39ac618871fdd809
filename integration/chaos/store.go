package chaos

import (
	"context"
	"errors"
	"sync"

	"github.com/doyen/doyen/gateway/fence"
)

var errRolledBack = errors.New("the transaction was rolled back")

// Store keeps a counter for each application key, protected by a fence.Guard. A resize moves a key
// to another partition, whose token then protects it.
type Store struct {
	guard    fence.Guard
	counters sync.Map
}

// Access is a counter read, or a write if Value is not 0.
type Access struct {
	Token fence.Token
	Key   string
	Value uint64
	Abort bool // roll back after passing the guard
}

// Result is the outcome of an Access. Value is the counter, unless the guard rejected the token as Stale.
type Result struct {
	Value uint64
	Stale bool
}

// Do has the net/rpc method signature, so that real processes can share a Store.
func (s *Store) Do(a Access, result *Result) error {
	err := s.guard.Do(context.Background(), a.Token, func() error {
		if a.Abort {
			return errRolledBack
		}
		if a.Value != 0 {
			s.counters.Store(a.Key, a.Value)
		}
		value, _ := s.counters.Load(a.Key)
		result.Value, _ = value.(uint64)
		return nil
	})
	result.Stale = errors.Is(err, fence.ErrStale)
	if result.Stale || errors.Is(err, errRolledBack) {
		return nil
	}
	return err
}
