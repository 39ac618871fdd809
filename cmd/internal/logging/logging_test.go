package logging

import (
	"bytes"
	"io"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestQueueBlockedOutputDropsLinesAndBoundsClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, writer := io.Pipe()
		q := NewQueue(writer)
		line := []byte(strings.Repeat("x", 1023) + "\n")
		const extraLines = 7
		for range maxQueuedBytes/len(line) + extraLines {
			_, _ = q.Write(line)
		}
		start := time.Now()
		q.Close()
		if elapsed := time.Since(start); elapsed != flushTimeout || q.overflowCount.Load() != extraLines {
			t.Errorf("Close took %v and %d lines were dropped; expected %v and %d", elapsed, q.overflowCount.Load(), flushTimeout, extraLines)
		}
		if _, err := io.ReadFull(reader, make([]byte, maxQueuedBytes)); err != nil {
			t.Error(err)
		}
	})
}

func TestQueueCountsWriteErrors(t *testing.T) {
	reader, writer := io.Pipe()
	reader.Close()
	synctest.Test(t, func(t *testing.T) {
		q := NewQueue(writer)
		NewLogger(q, slog.LevelInfo, false, nil).Info("line")
		q.Close()
		if q.writeErrorCount.Load() != 1 {
			t.Errorf("counted %d write errors; expected 1", q.writeErrorCount.Load())
		}
	})
}

func TestLoggerRateLimitsEachCallSite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var output bytes.Buffer
		q := NewQueue(&output)
		log := NewLogger(q, slog.LevelInfo, false, nil).With("server", "e1")
		library := slog.NewLogLogger(log.Handler(), slog.LevelWarn)
		for i := range burstLines + 11 {
			if i == burstLines+10 {
				library.Print("another statement")
				time.Sleep(time.Second)
			}
			library.Printf("flood %d", i)
		}
		q.Close()
		text := output.String()
		if strings.Count(text, "flood") != burstLines+1 || !strings.Contains(text, "another statement") || !strings.HasSuffix(text, "suppressed=10\n") {
			t.Errorf("the output is:\n%s", text)
		}
	})
}
