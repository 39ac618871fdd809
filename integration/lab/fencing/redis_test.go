//go:build system

package fencing

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/doyen/doyen/gateway/fence"
	"github.com/doyen/doyen/integration/lab/servers"
)

func newRedis(t testing.TB, flags ...string) (*redis.Client, fence.RedisGuard) {
	rdb, guard := connectRedis(servers.StartRedis(t, flags...))
	t.Cleanup(func() { rdb.Close() })
	return rdb, guard
}

func connectRedis(addr string) (*redis.Client, fence.RedisGuard) {
	rdb := redis.NewClient(&redis.Options{Addr: addr, ReadTimeout: time.Minute, MaxRetries: -1})
	return rdb, func(ctx context.Context, script string, keys []string, args ...any) (any, error) {
		return rdb.Eval(ctx, script, keys, args...).Result()
	}
}

func TestRedisGuardRejectsStaleWrites(t *testing.T) {
	rdb, guard := newRedis(t)
	ctx := t.Context()

	t.Run("writes commit in epoch order", func(t *testing.T) {
		checkOrdering(t, func(ctx context.Context, token fence.Token) error {
			_, err := guard.Do(ctx, token, "RPUSH", "log", token.Epoch)
			return err
		}, func() (epochs []uint64) {
			requireNoError(t, rdb.LRange(ctx, "log", 0, -1).ScanSlice(&epochs))
			return epochs
		})
	})
	t.Run("a script receives only its own keys and arguments", func(t *testing.T) {
		reply, err := guard.Eval(ctx, newToken("a", baseEpoch), "return table.concat(KEYS, ',') .. ' ' .. table.concat(ARGV, ',')", []string{"k1", "k2"}, "x", 2)
		if err != nil || reply != "k1,k2 x,2" {
			t.Fatalf("got %v, %v", reply, err)
		}
	})
	t.Run("other errors are returned unchanged", func(t *testing.T) {
		if _, err := guard.Do(ctx, newToken("a", baseEpoch), "GET", "absent"); !errors.Is(err, redis.Nil) {
			t.Fatalf("got %v, expected redis.Nil", err)
		}
	})
	t.Run("the released script and the Go guard fence each other", func(t *testing.T) {
		runReleasedScript := func(args ...any) error {
			return rdb.Eval(ctx, releasedRedisCheck+"return redis.call('INCR', KEYS[1])", []string{"doyen:fence:{shared}", "count"}, args...).Err()
		}
		for _, invalidArgs := range [][]any{{}, {""}, {"0"}, {"-1"}, {"nan"}, {"1e3"}, {"1.5"}, {fence.MaxEpoch + 1}} {
			if err := runReleasedScript(invalidArgs...); err == nil || !strings.Contains(err.Error(), "DOYEN_INVALID") {
				t.Errorf("epoch %v returned %v, expected DOYEN_INVALID", invalidArgs, err)
			}
		}
		requireNoError(t, runReleasedScript(5))
		_, err := guard.Do(ctx, newToken("shared", 4), "INCR", "count")
		expectStale(t, err, 5)
		_, err = guard.Do(ctx, newToken("shared", 6), "INCR", "count")
		requireNoError(t, err)
		if err := runReleasedScript(5); err == nil || err.Error() != "DOYEN_STALE 6" {
			t.Errorf("got %v, expected DOYEN_STALE 6", err)
		}
		if count := rdb.Get(ctx, "count").Val(); count != "2" {
			t.Errorf("%s writes were applied, expected 2", count)
		}
	})
}

func BenchmarkRedisWrite(b *testing.B) {
	rdb, guard := newRedis(b)
	ctx := b.Context()
	runBenchmark(b, "unguarded", func() error { return rdb.Set(ctx, "key", "value", 0).Err() })
	runBenchmark(b, "guarded", func() error {
		_, err := guard.Do(ctx, newToken("orders#7", baseEpoch), "SET", "key", "value")
		return err
	})
}
