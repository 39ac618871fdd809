package fence

import (
	"context"
	"database/sql"
	_ "embed"
	"errors"
	"math"
	"strconv"
	"time"
)

// PostgresSchema creates or upgrades the table public.doyen_fence, and merges
// into it the tables of that name in other schemas. It is one statement.
//
//go:embed postgres_schema.sql
var PostgresSchema string

// PostgresCheckToken fences the transaction that it starts, for drivers outside
// database/sql. It takes the resource, the epoch, the group epoch and the idle
// limit, as text such as '10s'. A stale token gets the error DOYEN_STALE.
const PostgresCheckToken = `SELECT public.doyen_fence_check($1, $2, $3, $4)`

// DefaultIdleLimit is how long a guarded PostgreSQL transaction may be idle.
const DefaultIdleLimit = 10 * time.Second

// SQLSTATE codes.
const (
	serializationFailure  = "40001"
	deadlockDetected      = "40P01"
	insufficientPrivilege = "42501"
	undefinedFunction     = "42883"
	undefinedTable        = "42P01"
)

// Postgres returns a guard for a PostgreSQL database, version 12 or later.
//
// A holder that pauses inside a transaction blocks its successor on the row lock. So the server
// terminates a guarded transaction that is idle, or leaves a result unread, for idleLimit; zero or
// less means [DefaultIdleLimit].
func Postgres(db *sql.DB, idleLimit time.Duration) *SQLGuard {
	if idleLimit <= 0 {
		idleLimit = DefaultIdleLimit
	}
	limit := strconv.FormatInt(min(max(idleLimit.Milliseconds(), 1), math.MaxInt32), 10) + "ms" // 0 would mean no limit
	return &SQLGuard{db: db, dialect: sqlDialect{
		schema:      PostgresSchema,
		table:       "public.doyen_fence",
		maxFunction: "greatest",
		isolation:   sql.LevelReadCommitted,
		checkToken: func(ctx context.Context, tx *sql.Tx, token Token) error {
			_, err := tx.ExecContext(ctx, PostgresCheckToken, token.Resource, int64(token.Epoch), int64(token.GroupEpoch), limit)
			return parseStaleError(token, err)
		},
	}}
}

// findSQLState returns the code of a pgx or lib/pq error, or "".
func findSQLState(err error) string {
	type stateError interface {
		error
		SQLState() string
	}
	if found, ok := errors.AsType[stateError](err); ok {
		return found.SQLState()
	}
	return ""
}
