//go:build system

package fencing

import (
	"context"
	"reflect"
	"strconv"
	"testing"

	"github.com/doyen/doyen/gateway/fence"
	"github.com/doyen/doyen/integration/lab/servers"
)

func BenchmarkSQLiteWriteByToken(b *testing.B) { measureTokenKinds(b, newSQLite(b).write) }

func BenchmarkPostgresWriteByToken(b *testing.B) {
	db := openDatabase(b, "pgx", servers.StartPostgres(b))
	measureTokenKinds(b, newStore(b, db, fence.Postgres(db, 0), "BIGSERIAL").write)
}

func BenchmarkRedisWriteByToken(b *testing.B) {
	_, guard := newRedis(b)
	measureTokenKinds(b, func(ctx context.Context, token fence.Token) error {
		_, err := guard.Do(ctx, token, "SET", "key", "value")
		return err
	})
}

// measureTokenKinds benchmarks a partition with a group epoch, a long-held lock,
// and the first write under each of many locks.
func measureTokenKinds(b *testing.B, write writeFunc) {
	ctx, partition := b.Context(), newToken("invoices#7", baseEpoch)
	// Reflection lets this file compile against the release that has no GroupEpoch.
	if field := reflect.ValueOf(&partition).Elem().FieldByName("GroupEpoch"); field.IsValid() {
		field.SetUint(baseEpoch - 1)
	}
	runBenchmark(b, "guarded-group", func() error { return write(ctx, partition) })
	runBenchmark(b, "guarded-lock", func() error { return write(ctx, newToken("leader", baseEpoch)) })
	lockCount := 0
	runBenchmark(b, "guarded-new-lock", func() error {
		lockCount++
		return write(ctx, newToken("order-"+strconv.Itoa(lockCount), baseEpoch))
	})
}
