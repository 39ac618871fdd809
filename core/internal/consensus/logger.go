package consensus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
)

// logAdapter forwards raft's log to slog. Raft logs every failed heartbeat and vote as an error, and the
// core already logs each state change, so only snapshot and log read failures are above debug level.
type logAdapter struct {
	ctx context.Context
	log *slog.Logger
}

// Accept implements hclog.SinkAdapter.
func (l *logAdapter) Accept(_ string, severity hclog.Level, message string, args ...any) {
	level := slog.LevelDebug
	isReadFailure := strings.Contains(message, "get log") && !slices.ContainsFunc(args, func(arg any) bool {
		err, _ := arg.(error)
		return errors.Is(err, raft.ErrLogNotFound) // expected when a follower needs a snapshot
	})
	if severity >= hclog.Error && l.ctx.Err() == nil && (strings.Contains(message, "snapshot") || isReadFailure) {
		level = slog.LevelWarn
	}
	if !l.log.Enabled(l.ctx, level) {
		return
	}
	formattedArgs := make([]any, len(args))
	for i, arg := range args {
		formattedArgs[i] = fmt.Sprint(arg)
	}
	l.log.Log(l.ctx, level, "raft: "+message, formattedArgs...)
}
