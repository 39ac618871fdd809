package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/doyen/doyen/cmd/doyen/internal/demo"
	"github.com/doyen/doyen/cmd/internal/logging"
)

type devCommand struct {
	Demo     bool       `help:"Add sample workers, show a hand-off, and offer failure drills on standard input."`
	Data     string     `placeholder:"DIR" help:"Keep the core's data here. Without it, nothing outlasts the process."`
	Listen   string     `default:"${gateway}" help:"The first edge's gateway, on loopback. Port 0 picks a free one."`
	HTTP     string     `name:"http" default:"127.0.0.1:7421" help:"The first edge's HTTP API and dashboard, on loopback."`
	LogLevel slog.Level `default:"error" placeholder:"LEVEL" help:"debug, info, warn or error (the default)."`
}

func (*devCommand) Help() string {
	return "Runs a core and three edges on loopback, without credentials, until it is interrupted.\n\n" +
		formatExamples("doyen dev --demo", "doyen dev --data ./doyen-data")
}

func (c *devCommand) Run(ctx context.Context, g *globals) error {
	if err := c.serve(ctx, g); ctx.Err() == nil {
		return err
	}
	return nil // A signal is the normal way to stop.
}

func (c *devCommand) serve(ctx context.Context, g *globals) (err error) {
	dir := c.Data
	if dir == "" {
		dir, err = os.MkdirTemp("", "doyen-dev-")
		if err != nil {
			return fmt.Errorf("%w; pass --data DIR", err)
		}
		defer func() { err = cmp.Or(err, os.RemoveAll(dir)) }()
	}
	signal.Ignore(syscall.SIGPIPE) // A closed standard error must not terminate the process.
	stderr := logging.NewQueue(g.stderr)
	defer stderr.Close()
	log := logging.NewLogger(stderr, c.LogLevel, false, nil)
	cluster, err := demo.Start(ctx, demo.Config{Dir: dir, Listen: c.Listen, HTTP: c.HTTP, Logger: log})
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, cluster.Close()) }()
	fmt.Fprint(g.stdout, "Doyen is running.\n\n")
	if err := cluster.PrintAddresses(g.stdout); err != nil {
		return err
	}
	if c.Demo {
		signal.Ignore(syscall.SIGTTIN) // Otherwise a terminal read would stop a background job.
		return cluster.RunDemo(ctx, g.stdin, g.stdout, os.Args[0])
	}
	cluster.PrintSampleCommands(g.stdout, os.Args[0], "work orders --partitions 8")
	fmt.Fprint(g.stdout, demo.StopHint)
	<-ctx.Done()
	return nil
}
