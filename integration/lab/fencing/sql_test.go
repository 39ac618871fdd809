package fencing

import (
	"context"
	"database/sql"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	_ "modernc.org/sqlite"

	"github.com/doyen/doyen/gateway/fence"
)

// baseEpoch has the magnitude of real epochs, which approximate Unix time in microseconds.
const baseEpoch = 1798912345678901

// specialCharacterNames would cause syntax errors or collisions if interpolated into SQL or Lua.
var specialCharacterNames = []string{"o'brien", "O'Brien", `a"; --`, "$1 ? %_", `]] \ {x}`, "naïve#7", "7", "07"}

func newToken(resource string, epoch uint64) fence.Token {
	return fence.Token{Resource: resource, Epoch: epoch}
}

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectStale(t testing.TB, err error, highest uint64) {
	t.Helper()
	if stale, ok := errors.AsType[*fence.StaleError](err); !ok || stale.Highest != highest {
		t.Fatalf("got %v, expected a StaleError with Highest %d", err, highest)
	}
}

// writeFunc appends the token's epoch to a store's log through the store's guard.
type writeFunc func(context.Context, fence.Token) error

// checkOrdering checks that accepted writes are in epoch order. The log must be empty initially.
func checkOrdering(t *testing.T, write writeFunc, readLog func() []uint64) {
	ctx := t.Context()
	for i, name := range specialCharacterNames { // Each name has a lower epoch than the previous one.
		current := uint64(fence.MaxEpoch - 2*i)
		requireNoError(t, write(ctx, newToken(name, current-1)))
		requireNoError(t, write(ctx, newToken(name, current)))
		expectStale(t, write(ctx, newToken(name, current-1)), current)
		requireNoError(t, write(ctx, newToken(name, current)))
	}
	requireNoError(t, write(ctx, newToken("digits", 9)))
	requireNoError(t, write(ctx, newToken("digits", 10))) // A string comparison would order 10 before 9.
	if err := write(ctx, newToken("unset", 0)); !errors.Is(err, fence.ErrInvalidToken) {
		t.Fatalf("epoch 0 returned %v, expected ErrInvalidToken", err)
	}
	initialCount := len(readLog())
	if expected := 3*len(specialCharacterNames) + 2; initialCount != expected {
		t.Fatalf("the log has %d writes, expected %d", initialCount, expected)
	}

	var issuedCount, acceptedCount atomic.Uint64
	var holders sync.WaitGroup
	for range 4 {
		holders.Go(func() {
			for range 15 {
				heldToken := newToken("raced", baseEpoch+issuedCount.Add(1))
				for range 2 {
					if err := write(ctx, heldToken); err == nil {
						acceptedCount.Add(1)
					} else if !errors.Is(err, fence.ErrStale) {
						t.Error(err)
					}
				}
			}
		})
	}
	holders.Wait()
	concurrentWrites := readLog()[initialCount:]
	if len(concurrentWrites) != int(acceptedCount.Load()) || !slices.IsSorted(concurrentWrites) || !slices.Contains(concurrentWrites, baseEpoch+issuedCount.Load()) {
		t.Fatalf("%d writes were accepted, and the log has %v", acceptedCount.Load(), concurrentWrites)
	}
}

// sqlStore is a guarded database with a log table that records each write.
type sqlStore struct {
	db    *sql.DB
	guard *fence.SQLGuard
}

func openDatabase(t testing.TB, driver, dsn string) *sql.DB {
	db, err := sql.Open(driver, dsn)
	requireNoError(t, err)
	t.Cleanup(func() { db.Close() })
	return db
}

// newStore recreates the tables. serialType is the database's auto-increment column type.
func newStore(t testing.TB, db *sql.DB, guard *fence.SQLGuard, serialType string) sqlStore {
	_, err := db.Exec("DROP TABLE IF EXISTS doyen_fence; DROP TABLE IF EXISTS log; CREATE TABLE log (id " + serialType + " PRIMARY KEY, epoch BIGINT)")
	requireNoError(t, err)
	requireNoError(t, guard.CreateTable(t.Context()))
	return sqlStore{db, guard}
}

func newSQLite(t testing.TB) sqlStore {
	db := openDatabase(t, "sqlite", filepath.Join(t.TempDir(), "test.db")+"?_pragma=busy_timeout(60000)&_pragma=journal_mode(WAL)")
	return newStore(t, db, fence.SQLite(db), "INTEGER")
}

func appendLog(tx *sql.Tx, epoch uint64) error {
	_, err := tx.Exec("INSERT INTO log (epoch) VALUES ($1)", int64(epoch))
	return err
}

func (s sqlStore) write(ctx context.Context, token fence.Token) error {
	return s.guard.Do(ctx, token, func(tx *sql.Tx) error { return appendLog(tx, token.Epoch) })
}

func (s sqlStore) readLog(t testing.TB) []uint64 {
	return queryColumn[uint64](t, s.db, "SELECT epoch FROM log ORDER BY id")
}

func queryColumn[T any](t testing.TB, db *sql.DB, query string) (values []T) {
	rows, err := db.Query(query)
	requireNoError(t, err)
	defer rows.Close()
	for rows.Next() {
		var value T
		requireNoError(t, rows.Scan(&value))
		values = append(values, value)
	}
	requireNoError(t, rows.Err())
	return values
}

func (s sqlStore) expectLog(t testing.TB, expected ...uint64) {
	t.Helper()
	if actual := s.readLog(t); !slices.Equal(actual, expected) {
		t.Fatalf("the log is %v, expected %v", actual, expected)
	}
}

func (s sqlStore) beginTx(t testing.TB, level sql.IsolationLevel) *sql.Tx {
	tx, err := s.db.BeginTx(t.Context(), &sql.TxOptions{Isolation: level})
	requireNoError(t, err)
	return tx
}

func checkSQLGuard(t *testing.T, newEmptyStore func(testing.TB) sqlStore) {
	checkSQLEpochRules(t, newEmptyStore)
	t.Run("writes commit in epoch order", func(t *testing.T) {
		s := newEmptyStore(t)
		checkOrdering(t, s.write, func() []uint64 { return s.readLog(t) })
	})
	t.Run("concurrent layouts commit in order", func(t *testing.T) {
		s := newEmptyStore(t)
		checkLayoutOrdering(t, s.write, func() []uint64 { return s.readLog(t) })
	})
	t.Run("check and write are atomic", func(t *testing.T) {
		s := newEmptyStore(t)
		requireNoError(t, s.write(t.Context(), newToken("a", 1))) // The next check updates no value, but must still lock the row.
		successorResult := make(chan error, 1)
		requireNoError(t, s.guard.Do(t.Context(), newToken("a", 1), func(tx *sql.Tx) error {
			go func() { successorResult <- s.write(t.Context(), newToken("a", 2)) }()
			time.Sleep(300 * time.Millisecond) // Let the successor attempt its write. A slow machine cannot cause a false failure.
			return appendLog(tx, 1)
		}))
		requireNoError(t, <-successorResult)
		s.expectLog(t, 1, 1, 2)
	})
	t.Run("a failed write is rolled back", func(t *testing.T) {
		s, errWrite := newEmptyStore(t), errors.New("failed")
		err := s.guard.Do(t.Context(), newToken("a", 2), func(tx *sql.Tx) error { return errors.Join(appendLog(tx, 2), errWrite) })
		if !errors.Is(err, errWrite) {
			t.Fatalf("got %v, expected %v", err, errWrite)
		}
		s.expectLog(t)
	})
	t.Run("a rejected transaction cannot be committed", func(t *testing.T) {
		s := newEmptyStore(t)
		requireNoError(t, s.write(t.Context(), newToken("a", 2)))
		tx := s.beginTx(t, sql.LevelDefault)
		requireNoError(t, appendLog(tx, 1))
		expectStale(t, s.guard.Check(t.Context(), tx, newToken("a", 1)), 2)
		if tx.Commit() == nil {
			t.Error("Commit succeeded after a stale check")
		}
		s.expectLog(t, 2)
	})
	t.Run("writes fail without the epoch table", func(t *testing.T) {
		s := newEmptyStore(t)
		_, err := s.db.Exec("DROP TABLE doyen_fence")
		requireNoError(t, err)
		if err := s.write(t.Context(), newToken("a", 1)); err == nil || !strings.Contains(err.Error(), "CreateTable") {
			t.Errorf("got %v, expected an error that mentions CreateTable", err)
		}
		s.expectLog(t)
	})
}

func TestSQLiteGuardRejectsStaleWrites(t *testing.T) { checkSQLGuard(t, newSQLite) }

func BenchmarkSQLiteWrite(b *testing.B) { benchmarkSQL(b, newSQLite(b)) }

// benchmarkSQL also measures an autocommit statement, because the guard requires a transaction that
// an unguarded write may not need.
func benchmarkSQL(b *testing.B, s sqlStore) {
	ctx := b.Context()
	runBenchmark(b, "unguarded-statement", func() error {
		_, err := s.db.ExecContext(ctx, "INSERT INTO log (epoch) VALUES ($1)", baseEpoch)
		return err
	})
	runBenchmark(b, "unguarded-transaction", func() error {
		tx, err := s.db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		return errors.Join(appendLog(tx, baseEpoch), tx.Commit())
	})
	runBenchmark(b, "guarded", func() error { return s.write(ctx, newToken("orders#7", baseEpoch)) })
}

func runBenchmark(b *testing.B, name string, write func() error) {
	b.Run(name, func(b *testing.B) {
		for b.Loop() {
			requireNoError(b, write())
		}
	})
}
