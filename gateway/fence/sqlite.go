package fence

import (
	"context"
	"database/sql"
	_ "embed"
	"strings"
)

// SQLiteSchema creates or upgrades the table doyen_fence. It is several statements.
//
//go:embed sqlite_schema.sql
var SQLiteSchema string

// SQLiteCheckToken fences the transaction that it starts, for drivers outside
// database/sql. It takes the resource, the epoch and the group epoch. A stale
// token gets the error DOYEN_STALE; roll back.
const SQLiteCheckToken = `INSERT INTO doyen_fence_check VALUES (?, ?, ?)`

const (
	// sqliteCheckRecorded matches one row if the token is current and recorded
	// already. It takes the write lock without compiling the triggers.
	sqliteCheckRecorded = `UPDATE doyen_fence SET epoch = epoch WHERE resource = ? AND epoch = ?
AND ? <= coalesce((SELECT epoch FROM doyen_fence WHERE resource = ?), 0)`

	// sqliteSelectHighest returns the epoch that refused a token, which RAISE cannot report.
	sqliteSelectHighest = `SELECT coalesce((SELECT epoch FROM doyen_fence WHERE resource = $1), max(epoch)) FROM doyen_fence
WHERE resource = $2 OR resource >= '#' AND resource < '$' AND $2 = '' AND instr('#' || $1, resource) = 1`
)

// SQLite returns a guard for a SQLite database, version 3.35 or later. Open it
// with a busy timeout, so that writers wait for each other.
func SQLite(db *sql.DB) *SQLGuard {
	return &SQLGuard{db: db, dialect: sqlDialect{schema: SQLiteSchema, table: "doyen_fence", maxFunction: "max", checkToken: checkSQLite}}
}

func checkSQLite(ctx context.Context, tx *sql.Tx, token Token) error {
	epoch, groupEpoch := int64(token.Epoch), int64(token.GroupEpoch)
	result, err := tx.ExecContext(ctx, sqliteCheckRecorded, token.Resource, epoch, groupEpoch, token.getGroupKey())
	if err != nil {
		return err
	}
	if rowCount, err := result.RowsAffected(); err != nil || rowCount == 1 {
		return err
	}
	_, err = tx.ExecContext(ctx, SQLiteCheckToken, token.Resource, epoch, groupEpoch)
	if err == nil || !strings.Contains(err.Error(), "DOYEN_STALE") {
		return err
	}
	stale := &StaleError{Token: token}
	if err := tx.QueryRowContext(ctx, sqliteSelectHighest, token.Resource, token.getGroupKey()).Scan(&stale.Highest); err != nil {
		return err
	}
	return stale
}
