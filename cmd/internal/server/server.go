// Package server is the startup code that doyen-core and doyen-edge share: flags, logging, signals,
// exit codes and the --metrics listener. It is independent of the node type.
package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"google.golang.org/grpc/grpclog"

	"github.com/doyen/doyen/cmd/internal/build"
	"github.com/doyen/doyen/cmd/internal/logging"
	"github.com/doyen/doyen/cmd/internal/settings"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/transport"
)

// Flags are the flags common to both servers.
type Flags struct {
	Cluster   string           `placeholder:"NAME" help:"The cluster's name, which keeps clusters apart. By default the certificate's, or \"doyen\"."`
	Certs     string           `placeholder:"DIR" help:"Credentials from 'doyen certs'. Needed to listen beyond loopback."`
	Insecure  bool             `help:"Listen beyond loopback without credentials: whoever can connect may do anything."`
	Metrics   []string         `placeholder:"ADDR" help:"Serve /metrics, /healthz and /readyz at each address, read-only and in plain HTTP, even with --certs."`
	Pprof     bool             `help:"Serve /debug/pprof/ on the --metrics listener, at a loopback address only."`
	LogLevel  slog.Level       `default:"info" placeholder:"LEVEL" help:"debug, info, warn or error."`
	LogFormat logFormat        `default:"text" placeholder:"FORMAT" help:"text or json."`
	Version   kong.VersionFlag `env:"-" help:"Print the version and exit."`
}

type logFormat string

func (f *logFormat) UnmarshalText(text []byte) error {
	*f = logFormat(strings.ToLower(strings.TrimSpace(string(text))))
	if *f != "text" && *f != "json" {
		return fmt.Errorf("%q is neither text nor json", text)
	}
	return nil
}

// Validate is called by kong.
func (f *Flags) Validate() error {
	if f.Pprof && len(f.listMetricsAddresses()) == 0 {
		return errors.New("--pprof is served on the metrics listener, so it needs --metrics ADDR")
	}
	return nil
}

// listMetricsAddresses returns --metrics without empty or repeated entries.
func (f *Flags) listMetricsAddresses() (addrs []string) {
	for _, addr := range f.Metrics {
		addr = strings.TrimSpace(addr)
		if addr != "" && !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// Node is a running core or edge.
type Node interface {
	// Healthy fails only for a fault in this process, never for a fault in a peer.
	Healthy() error
	Ready() error
	Close() error
}

// Env holds the dependencies that Program.Start passes to a node.
type Env struct {
	Logger   *slog.Logger
	Metrics  prometheus.Registerer
	Endpoint transport.Endpoint
}

// Program is a server's command line: a struct for kong that embeds Flags.
type Program interface {
	Start(context.Context, Env) (Node, error)
	// HeapFloor returns the size in bytes of the heap ballast, which makes garbage collection less
	// frequent.
	HeapFloor() int
}

// Main parses the command line, runs the node until SIGTERM or SIGINT, and exits. flags must point
// to the Flags that program embeds.
func Main(name, description string, program Program, flags *Flags) {
	settings.TrimCarriageReturns()
	parser := kong.Must(program, kong.Name(name), kong.Description(description),
		kong.DefaultEnvars("DOYEN"), kong.Vars{"version": name + " " + build.Version})
	stderr, exitCode := logging.NewQueue(os.Stderr), 0
	if _, err := parser.Parse(os.Args[1:]); err != nil {
		fmt.Fprintf(stderr, "%s: %v; see `%[1]s --help`\n", name, err)
		exitCode = 2
	} else if err := runServer(program, flags, stderr); err != nil {
		fmt.Fprintf(stderr, "%s: %s\n", name, strings.ReplaceAll(err.Error(), "\n", "; "))
		exitCode = 1
	}
	stderr.Close()
	os.Exit(exitCode)
}

func runServer(program Program, flags *Flags, stderr *logging.Queue) error {
	// The ballast counts as live heap, and is never accessed. Without it a server's small heap is
	// collected dozens of times a second under load. A higher GOGC would also multiply a large ledger's
	// memory.
	defer runtime.KeepAlive(make([]byte, program.HeapFloor()))
	ctx, restoreSignals := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer restoreSignals()
	// Ignore SIGHUP, because credentials reload automatically, and SIGPIPE, which a closed log reader
	// raises. Either would terminate the server.
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)

	registry := prometheus.NewRegistry()
	log := logging.NewLogger(stderr, flags.LogLevel, flags.LogFormat == "json", registry)
	slog.SetDefault(log) // A library that uses package log would write to os.Stderr.
	// Most of gRPC's error logs are client disconnections, so log them at debug level.
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, slog.NewLogLogger(log.Handler(), slog.LevelDebug).Writer()))
	credentials, err := auth.Load(flags.Certs, log)
	if err != nil {
		return err
	}
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	env := Env{Logger: log, Metrics: registry, Endpoint: transport.Endpoint{Credentials: credentials, Insecure: flags.Insecure}}

	// Listen before starting the node: an invalid address then changes nothing on disk, and liveness
	// probes pass while a large snapshot loads.
	metricsServer := &monitor{metrics: registry, pprof: flags.Pprof}
	for _, addr := range flags.listMetricsAddresses() {
		listener, err := env.Endpoint.Listen(addr)
		if err != nil {
			return fmt.Errorf("--metrics: %w", err)
		}
		defer metricsServer.startServer(listener, log)()
	}
	node, err := program.Start(ctx, env)
	if errors.Is(err, context.Canceled) {
		return nil
	} else if err != nil {
		return err
	}
	metricsServer.node.Store(&node)

	<-ctx.Done()
	restoreSignals() // A second signal terminates the process immediately.
	metricsServer.node.Store(nil)
	log.Info("stopping", "cause", context.Cause(ctx))
	return node.Close()
}
