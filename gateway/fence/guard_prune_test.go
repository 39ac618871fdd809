package fence

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
)

func TestPruningKeepsLongHeldLeases(t *testing.T) {
	g := Guard{MaxResources: 200}
	write := func(resource string, epoch uint64) error {
		return g.Do(t.Context(), Token{Resource: resource, Epoch: epoch}, noopWrite)
	}
	requireNoError(t, write("billing/leader", 1))
	requireNoError(t, write("billing/order-7#0", 2))
	requireNoError(t, write("billing/order-corrupt", MaxEpoch))
	for epoch := uint64(100); epoch < 20_000; epoch++ {
		requireNoError(t, write(fmt.Sprint("billing/order-", epoch), epoch))
		if epoch%20 == 0 {
			requireNoError(t, write("billing/order-active", 3))
		}
	}
	requireNoError(t, write("billing/leader", 1))    // idle throughout
	requireNoError(t, write("billing/order-7#0", 2)) // idle throughout
	requireNoError(t, write("billing/scheduler", 4)) // the first write to this lock
	if err := write("billing/order-100", 99); !errors.Is(err, ErrStale) {
		t.Errorf("a stale write to a pruned lock got %v", err)
	}
	if count := len(g.locks) + len(g.partitions); count > g.MaxResources {
		t.Errorf("the guard has %d entries", count)
	}
}

func TestPruningNeverAcceptsStaleEpoch(t *testing.T) {
	for limit := 1; limit <= 40; limit++ {
		g, highest, random := Guard{MaxResources: limit}, map[string]uint64{}, rand.New(rand.NewPCG(1, uint64(limit)))
		for step := range uint64(2000) {
			token := Token{Resource: fmt.Sprintf("%c%c%d", 'a'+random.IntN(12), 'a'+random.IntN(12), random.IntN(2)), Epoch: 1 + step + random.Uint64N(500)}
			switch err := g.Do(t.Context(), token, noopWrite); {
			case err == nil && token.Epoch < highest[token.Resource]:
				t.Fatalf("limit %d: %v passed after epoch %d", limit, token, highest[token.Resource])
			case err == nil:
				highest[token.Resource] = token.Epoch
			case !errors.Is(err, ErrStale):
				t.Fatalf("limit %d: %v", limit, err)
			}
		}
		if len(g.floors) > maxFloorCount+1 {
			t.Errorf("limit %d: the guard has %d floors", limit, len(g.floors))
		}
	}
}
