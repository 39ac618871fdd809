//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"errors"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/proto/limits"
)

// saveMode selects when a worker saves 4 KiB checkpoints.
type saveMode int

const (
	saveNever     saveMode = iota
	saveGradually          // once for each partition without one, setupSaveConcurrency at a time
	saveOnce               // once for every partition, all at /start
	saveInLoop             // for every partition, from /start to /stop
)

const setupSaveConcurrency = 1024

func runWorkers(l *load) {
	saveSlots := make(chan struct{}, setupSaveConcurrency)
	runConcurrently(l.spec.ClientCount, func(i int) {
		c := l.newSDKClient(i)
		defer c.Close()
		group := client.Group{Name: l.spec.Groups[i%len(l.spec.Groups)], Partitions: l.spec.PartitionCount}
		l.requireNoError(c.Work(l.ctx, group, func(ctx context.Context, p *client.Partition) error {
			l.updateStats(func(s *loadStats) { s.HeldCount++ })
			l.saveCheckpoints(ctx, p, saveSlots)
			if len(p.Checkpoint()) == limits.ValueBytes {
				l.updateStats(func(s *loadStats) { s.CheckpointedCount++ })
				defer l.updateStats(func(s *loadStats) { s.CheckpointedCount-- })
			}
			<-ctx.Done()
			l.updateStats(func(s *loadStats) {
				s.HeldCount--
				if errors.Is(context.Cause(ctx), client.ErrLost) {
					s.LostCount++
				}
			})
			return nil
		}))
	})
}

func (l *load) saveCheckpoints(ctx context.Context, p *client.Partition, saveSlots chan struct{}) {
	saveCheckpoint := func() error {
		checkpoint := make([]byte, limits.ValueBytes)
		rand.Read(checkpoint) // No two saves are equal, and none is compressible.
		return p.Save(checkpoint)
	}
	// saveUntilStored retries a refused save, as an application would.
	saveUntilStored := func() {
		for ctx.Err() == nil && len(p.Checkpoint()) == 0 && l.countFloodCall(saveCheckpoint) != nil {
			waitBeforeRetry(ctx)
		}
	}
	switch l.spec.SaveMode {
	case saveGradually:
		select {
		case saveSlots <- struct{}{}:
			saveUntilStored()
			<-saveSlots
		case <-ctx.Done():
		}
	case saveOnce:
		if l.waitForFloodStart(ctx) {
			saveUntilStored()
		}
	case saveInLoop:
		for l.waitForFloodStart(ctx) && ctx.Err() == nil && l.floodCtx.Err() == nil {
			if l.countFloodCall(saveCheckpoint) != nil {
				waitBeforeRetry(ctx)
			}
		}
	}
}
