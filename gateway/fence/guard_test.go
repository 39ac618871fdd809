package fence

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// nameNeedingEscapes needs escaping in every transport.
const nameNeedingEscapes = "naïve 100% a+b/c#7"

func noopWrite() error { return nil }

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectStale(t testing.TB, err error, token Token, highest uint64) {
	t.Helper()
	stale, ok := errors.AsType[*StaleError](err)
	if !ok || !errors.Is(err, ErrStale) || *stale != (StaleError{token, highest}) {
		t.Fatalf("got %v, expected %v rejected with highest epoch %d", err, token, highest)
	}
}

func TestGuardRejectsOnlyLowerEpochOfSameResource(t *testing.T) {
	var g Guard
	for _, token := range []Token{{Resource: "a", Epoch: 5}, {Resource: "a", Epoch: 5}, {Resource: "a", Epoch: 7}, {Resource: "b", Epoch: 1}} {
		requireNoError(t, g.Do(t.Context(), token, noopWrite))
	}
	err := g.Do(t.Context(), Token{Resource: "a", Epoch: 6}, func() error { return errors.New("the write ran") })
	expectStale(t, err, Token{Resource: "a", Epoch: 6}, 7)
}

func TestGuardRejectsInvalidTokens(t *testing.T) {
	var g Guard
	for _, token := range []Token{{}, {Resource: "a#", Epoch: 1}, {Resource: "#a", Epoch: 1}, {Resource: "a#0", Epoch: 1, GroupEpoch: 2}, {Resource: "a", Epoch: 0}, {Resource: "", Epoch: 1}, {Resource: "a", Epoch: MaxEpoch + 1}, {Resource: "a\x00", Epoch: 1}, {Resource: "\xff", Epoch: 1}, {Resource: strings.Repeat("a", 514), Epoch: 1}} {
		if err := g.Do(t.Context(), token, noopWrite); !errors.Is(err, ErrInvalidToken) {
			t.Errorf("%v: got %v", token, err)
		}
	}
	requireNoError(t, g.Do(t.Context(), Token{Resource: "a", Epoch: 1}, noopWrite))
}

func TestGuardHigherEpochWaitsForActiveWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Guard
		ctx, start := t.Context(), time.Now()
		write := func(token Token, duration time.Duration) <-chan error {
			result := make(chan error, 1)
			go func() { result <- g.Do(ctx, token, func() error { time.Sleep(duration); return nil }) }()
			synctest.Wait()
			return result
		}
		first, concurrent := write(Token{Resource: "a", Epoch: 1}, time.Minute), write(Token{Resource: "a", Epoch: 1}, 2*time.Minute)
		superseded, last := write(Token{Resource: "a", Epoch: 2}, 0), write(Token{Resource: "a", Epoch: 3}, 0)

		expectStale(t, <-write(Token{Resource: "a", Epoch: 1}, 0), Token{Resource: "a", Epoch: 1}, 3)
		requireNoError(t, <-write(Token{Resource: "b", Epoch: 9}, 0))
		timeoutCtx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		if err := g.Do(timeoutCtx, Token{Resource: "a", Epoch: 3}, noopWrite); !errors.Is(err, context.DeadlineExceeded) || time.Since(start) != time.Second {
			t.Fatalf("got %v after %s", err, time.Since(start))
		}

		requireNoError(t, <-last)
		if waited := time.Since(start); waited != 2*time.Minute {
			t.Fatalf("the successor wrote after %s", waited)
		}
		requireNoError(t, errors.Join(<-first, <-concurrent))
		expectStale(t, <-superseded, Token{Resource: "a", Epoch: 2}, 3)
	})
}

func TestGuardConcurrentWritesRunInEpochOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			g                Guard
			mu               sync.Mutex
			lastWrittenEpoch uint64
			writeCount       int
			holders          sync.WaitGroup
		)
		for epoch := uint64(1); epoch <= 200; epoch++ {
			random := rand.New(rand.NewPCG(1, epoch))
			holders.Go(func() {
				time.Sleep(time.Duration(epoch*10) * time.Second)
				write := func() error {
					time.Sleep(time.Duration(random.IntN(30)+1) * time.Second)
					mu.Lock()
					defer mu.Unlock()
					if epoch < lastWrittenEpoch {
						t.Errorf("epoch %d was written after %d", epoch, lastWrittenEpoch)
					}
					lastWrittenEpoch = epoch
					writeCount++
					return nil
				}
				for range 5 {
					_ = g.Do(t.Context(), Token{Resource: "a", Epoch: epoch}, write) // Most writes are rejected as stale.
				}
			})
		}
		holders.Wait()
		if lastWrittenEpoch != 200 || writeCount < 50 {
			t.Fatalf("%d writes, the last from epoch %d", writeCount, lastWrittenEpoch)
		}
	})
}

func TestGuardWritePanicReleasesResource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Guard
		func() {
			defer func() { _ = recover() }()
			_ = g.Do(t.Context(), Token{Resource: "a", Epoch: 1}, func() error { panic("broken") })
		}()
		requireNoError(t, g.Do(t.Context(), Token{Resource: "a", Epoch: 2}, noopWrite))
	})
}

func TestGuardFullOfPartitionsRefusesNewResources(t *testing.T) {
	g := Guard{MaxResources: 1}
	requireNoError(t, g.Do(t.Context(), Token{Resource: "a#0", Epoch: 2}, noopWrite))
	if err := g.Do(t.Context(), Token{Resource: "b", Epoch: 1}, noopWrite); !errors.Is(err, ErrFull) {
		t.Fatalf("got %v", err)
	}
	expectStale(t, g.Do(t.Context(), Token{Resource: "a#0", Epoch: 1}, noopWrite), Token{Resource: "a#0", Epoch: 1}, 2)
}

func FuzzTokenRoundTrip(f *testing.F) {
	f.Add("orders%237", "1798912345678901", "1798912345678900")
	f.Add("%zz", "-1", "")
	f.Fuzz(func(t *testing.T, resource, epoch, groupEpoch string) {
		token, err := decodeToken([]string{resource}, []string{epoch}, []string{groupEpoch})
		if err != nil {
			return
		}
		resource, epoch, groupEpoch = token.encodeHeaders()
		if decoded, err := decodeToken([]string{resource}, []string{epoch}, []string{groupEpoch}); decoded != token || strings.ContainsAny(resource, " \r\n") {
			t.Fatalf("%v became %q, then %v, %v", token, resource, decoded, err)
		}
	})
}

// benchmarkGuardOverhead benchmarks a write without its guard and with it.
func benchmarkGuardOverhead(b *testing.B, unguarded, guarded func() error) {
	for _, c := range []struct {
		name  string
		write func() error
	}{{"unguarded", unguarded}, {"guarded", guarded}} {
		b.Run(c.name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if err := c.write(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

func BenchmarkMemoryWrite(b *testing.B) {
	var g Guard
	ctx, data := b.Context(), map[string]int{}
	write := func() error { data["key"]++; return nil }
	benchmarkGuardOverhead(b, write, func() error { return g.Do(ctx, Token{Resource: "orders#7", Epoch: 2, GroupEpoch: 1}, write) })
}
