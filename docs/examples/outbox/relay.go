package main

import (
	"context"
	"database/sql"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/fence"
)

const (
	shardCount   = 16 // as in schema.sql
	batchSize    = 100
	pollInterval = 200 * time.Millisecond
)

type message struct {
	id           int64
	key, payload string
}

// runRelay serves this worker's share of the shards until ctx ends.
func runRelay(ctx context.Context, c *client.Client, guard *fence.SQLGuard) error {
	return c.Work(ctx, client.Group{Name: "outbox", Partitions: shardCount}, func(ctx context.Context, p *client.Partition) error {
		// Holding is not cancelled by a revoke, so the batch in progress can commit during a hand-off.
		holdingCtx := p.Holding()
		for ctx.Err() == nil {
			movedCount := 0
			err := guard.Do(holdingCtx, p.Token(), func(tx *sql.Tx) (err error) {
				movedCount, err = moveBatch(holdingCtx, tx, p.ID)
				return err
			})
			if err != nil {
				return err
			}
			if movedCount < batchSize {
				select {
				case <-time.After(pollInterval):
				case <-ctx.Done():
				}
			}
		}
		return nil
	})
}

// moveBatch reads inside the fenced transaction, so it sees every write of earlier holders. It deletes
// delivered rows instead of keeping a cursor, which would skip a row with a low id that committed
// late.
func moveBatch(ctx context.Context, tx *sql.Tx, shard int) (movedCount int, _ error) {
	batch, err := selectOldest(ctx, tx, shard)
	if err != nil {
		return 0, err
	}
	for _, m := range batch {
		if _, err := tx.ExecContext(ctx, "INSERT INTO delivered (id, key, payload) VALUES ($1, $2, $3)", m.id, m.key, m.payload); err != nil {
			return 0, err
		}
		if _, err := tx.ExecContext(ctx, "DELETE FROM outbox WHERE id = $1", m.id); err != nil {
			return 0, err
		}
	}
	return len(batch), nil
}

func selectOldest(ctx context.Context, tx *sql.Tx, shard int) (batch []message, _ error) {
	rows, err := tx.QueryContext(ctx, "SELECT id, key, payload FROM outbox WHERE shard = $1 ORDER BY id LIMIT $2", shard, batchSize)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var m message
		if err := rows.Scan(&m.id, &m.key, &m.payload); err != nil {
			return nil, err
		}
		batch = append(batch, m)
	}
	return batch, rows.Err()
}
