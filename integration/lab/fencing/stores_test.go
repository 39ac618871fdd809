//go:build system

package fencing

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/doyen/doyen/gateway/fence"
	"github.com/doyen/doyen/integration/lab/servers"
)

// idleTimeout bounds how long a holder paused in a transaction blocks its successor.
const idleTimeout = 4 * time.Second

// storeDriver starts and dials a store that holds a list of lines, with or without a guard.
type storeDriver struct {
	start               func(t *testing.T, guarded bool) (addr string, lines func() []string)
	dial                func(addr string, guarded bool) (storeWriter, error)
	pausesInTransaction bool // the holder is paused between its write and its commit
}

type storeWriter struct {
	// write appends a line. If it uses a transaction, it calls beforeCommit.
	write func(ctx context.Context, token fence.Token, line string, beforeCommit func()) error
	conn  io.Closer
}

var storeDrivers = map[string]storeDriver{
	"memory":                      {start: startMemory, dial: dialMemory},
	"gRPC":                        {start: startGRPC, dial: dialGRPC},
	"HTTP":                        {start: startHTTP, dial: dialHTTP},
	"Redis":                       {start: startRedis, dial: dialRedis},
	"SQLite":                      {start: startSQLite, dial: dialSQLite},
	"PostgreSQL":                  {start: startPostgres, dial: dialPostgres},
	"PostgreSQL in a transaction": {start: startPostgres, dial: dialPostgres, pausesInTransaction: true},
}

// memoryStore holds the lines of the stores that run in the test process.
type memoryStore struct {
	health.UnimplementedHealthServer
	mu    sync.Mutex
	lines []string
}

func (l *memoryStore) appendLine(line string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, line)
}

func (l *memoryStore) readLines() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.lines)
}

func serveHTTP(t *testing.T, handler http.Handler) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func postRequest(ctx context.Context, transport http.RoundTripper, addr string, query url.Values) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, addr+"?"+query.Encode(), nil)
	if err != nil {
		return err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		return nil
	case http.StatusConflict:
		return fence.ErrStale
	}
	return errors.Join(errors.New(response.Status), fence.ResponseError(response))
}

// startMemory calls Guard.Do directly, with a token parsed from query parameters.
func startMemory(t *testing.T, guarded bool) (string, func() []string) {
	var data memoryStore
	var guard fence.Guard
	return serveHTTP(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		appendLine := func() error { data.appendLine(r.FormValue("line")); return nil }
		epoch, _ := strconv.ParseUint(r.FormValue("epoch"), 10, 64) // A parse error yields 0, which the guard rejects.
		var err error
		if guarded {
			err = guard.Do(r.Context(), newToken(r.FormValue("resource"), epoch), appendLine)
		} else {
			err = appendLine()
		}
		if errors.Is(err, fence.ErrStale) {
			w.WriteHeader(http.StatusConflict)
		} else if err != nil {
			w.WriteHeader(http.StatusBadRequest)
		}
	})), data.readLines
}

func dialMemory(addr string, _ bool) (storeWriter, error) {
	return storeWriter{func(ctx context.Context, token fence.Token, line string, _ func()) error {
		return postRequest(ctx, http.DefaultTransport, addr, url.Values{"line": {line}, "resource": {token.Resource}, "epoch": {fmt.Sprint(token.Epoch)}})
	}, io.NopCloser(nil)}, nil
}

func startHTTP(t *testing.T, guarded bool) (string, func() []string) {
	var data memoryStore
	var handler http.Handler = http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { data.appendLine(r.FormValue("line")) })
	if guarded {
		handler = new(fence.Guard).Middleware(handler)
	}
	return serveHTTP(t, handler), data.readLines
}

func dialHTTP(addr string, _ bool) (storeWriter, error) {
	return storeWriter{func(ctx context.Context, token fence.Token, line string, _ func()) error {
		return postRequest(fence.NewContext(ctx, token), fence.Transport{}, addr, url.Values{"line": {line}})
	}, io.NopCloser(nil)}, nil
}

// Check appends request.Service. The health service provides a gRPC method with a string argument,
// so the test needs no schema.
func (l *memoryStore) Check(_ context.Context, request *health.HealthCheckRequest) (*health.HealthCheckResponse, error) {
	l.appendLine(request.Service)
	return new(health.HealthCheckResponse), nil
}

func startGRPC(t *testing.T, guarded bool) (string, func() []string) {
	var data memoryStore
	var options []grpc.ServerOption
	if guarded {
		options = append(options, grpc.UnaryInterceptor(new(fence.Guard).UnaryServerInterceptor()))
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	server := grpc.NewServer(options...)
	health.RegisterHealthServer(server, &data)
	go func() { _ = server.Serve(listener) }() // The client reports any failure.
	t.Cleanup(server.Stop)
	return listener.Addr().String(), data.readLines
}

func dialGRPC(addr string, _ bool) (storeWriter, error) {
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithUnaryInterceptor(fence.UnaryClientInterceptor()))
	if err != nil {
		return storeWriter{}, err
	}
	return storeWriter{func(ctx context.Context, token fence.Token, line string, _ func()) error {
		_, err := health.NewHealthClient(conn).Check(fence.NewContext(ctx, token), &health.HealthCheckRequest{Service: line})
		return err
	}, conn}, nil
}

func startRedis(t *testing.T, _ bool) (string, func() []string) {
	rdb, _ := newRedis(t)
	return rdb.Options().Addr, func() []string {
		lines, err := rdb.LRange(t.Context(), "journal", 0, -1).Result()
		requireNoError(t, err)
		return lines
	}
}

func dialRedis(addr string, guarded bool) (storeWriter, error) {
	rdb, guard := connectRedis(addr)
	return storeWriter{func(ctx context.Context, token fence.Token, line string, _ func()) error {
		if !guarded {
			return rdb.RPush(ctx, "journal", line).Err()
		}
		_, err := guard.Do(ctx, token, "RPUSH", "journal", line)
		return err
	}, rdb}, nil
}

func startSQLite(t *testing.T, _ bool) (string, func() []string) {
	dsn := filepath.Join(t.TempDir(), "test.db") + "?_pragma=busy_timeout(60000)"
	return dsn, createJournal(t, openDatabase(t, "sqlite", dsn), fence.SQLiteSchema, "INTEGER")
}

func startPostgres(t *testing.T, _ bool) (string, func() []string) {
	dsn := servers.StartPostgres(t)
	return dsn, createJournal(t, openDatabase(t, "pgx", dsn), fence.PostgresSchema, "BIGSERIAL")
}

func createJournal(t *testing.T, db *sql.DB, schema, serialType string) (readLines func() []string) {
	_, err := db.Exec(schema + "CREATE TABLE journal (id " + serialType + " PRIMARY KEY, line TEXT)")
	requireNoError(t, err)
	return func() []string { return queryColumn[string](t, db, "SELECT line FROM journal ORDER BY id") }
}

func dialSQLite(dsn string, guarded bool) (storeWriter, error) {
	db, err := sql.Open("sqlite", dsn)
	return newSQLWriter(db, fence.SQLite(db), guarded), err
}

func dialPostgres(dsn string, guarded bool) (storeWriter, error) {
	db, err := sql.Open("pgx", dsn)
	return newSQLWriter(db, fence.Postgres(db, idleTimeout), guarded), err
}

func newSQLWriter(db *sql.DB, guard *fence.SQLGuard, guarded bool) storeWriter {
	return storeWriter{func(ctx context.Context, token fence.Token, line string, beforeCommit func()) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }() // No-op after Commit.
		if guarded {
			if err := guard.Check(ctx, tx, token); err != nil {
				return err
			}
		}
		if _, err := tx.ExecContext(ctx, "INSERT INTO journal (line) VALUES ($1)", line); err != nil {
			return err
		}
		beforeCommit()
		return tx.Commit()
	}, db}
}
