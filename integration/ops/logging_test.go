//go:build system

package ops

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

// newFullPipe returns a host whose processes have a full pipe as standard error,
// and a function that closes the pipe's only reader.
func newFullPipe(t *testing.T) (host procs.Host, closeReader func()) {
	path := filepath.Join(t.TempDir(), "stderr")
	requireNoError(t, syscall.Mkfifo(path, 0o600))
	fd, err := syscall.Open(path, syscall.O_RDWR|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
	requireNoError(t, err)
	for err == nil {
		_, err = syscall.Write(fd, []byte{'\n'})
	}
	if !errors.Is(err, syscall.EAGAIN) {
		t.Fatal(err)
	}
	reader := os.NewFile(uintptr(fd), path)
	t.Cleanup(func() { reader.Close() })
	return procs.Host{Prefix: []string{"sh", "-c", `exec "$@" 2>"$0"`, path}}, func() { reader.Close() }
}

func waitForDroppedLines(t *testing.T, server *procs.Server, cause string) {
	t.Helper()
	seriesPattern := regexp.MustCompile(`\ndoyen_log_lines_dropped_total\{cause="` + cause + `"\} [1-9]`)
	procs.WaitUntil(t, server.Name+" to count dropped lines", func() error {
		if page := procs.WaitForPage(t, "http://"+server.Metrics+"/metrics", http.StatusOK, "doyen_"); !seriesPattern.MatchString(page) {
			return fmt.Errorf("no metric matches %s", seriesPattern)
		}
		return nil
	})
}

func TestSystemServersWorkWithStandardErrorFullOrClosed(t *testing.T) {
	t.Parallel()
	host, closeReader := newFullPipe(t)
	debugFlags := []string{"--log-level", "debug"}
	c := procs.Start(t, procs.Options{Cores: 1, Edges: 1, CoreFlags: debugFlags, EdgeFlags: debugFlags})
	servers := []*procs.Server{c.Cores[0], c.Edges[0]}
	restartServers := func() {
		for _, server := range servers {
			server.Restart()
		}
		c.WaitUntilReady()
		c.CLI().MustRun("lock", "job", "--timeout", "30s", "--", "true")
	}
	for _, server := range servers {
		server.Args = append(host.Prefix[:len(host.Prefix):len(host.Prefix)], server.Args...)
	}
	restartServers()
	for _, server := range servers {
		if code := server.Terminate(); code != 0 {
			t.Errorf("with a full pipe, %s exited with %d", server.Name, code)
		}
	}

	restartServers()
	closeReader()
	for _, server := range servers {
		waitForDroppedLines(t, server, "write_error")
	}
	c.CLI().MustRun("lock", "job", "--", "true")
}

func TestSystemDevWorksWithStandardErrorFullOrClosed(t *testing.T) {
	t.Parallel()
	host, closeReader := newFullPipe(t)
	cli := procs.CLI{T: t, Gateways: procs.ReserveAddr(t)}
	dev := host.Start(t, procs.GetBinaryPath(t, "doyen"), "dev", "--log-level", "debug", "--listen", cli.Gateways, "--http", procs.ReserveAddr(t))
	dev.WaitForOutput("Doyen is running")
	cli.MustRun("lock", "job", "--", "true")
	closeReader()
	cli.MustRun("lock", "job", "--", "true")
	if code := dev.Terminate(); code != 0 {
		t.Errorf("doyen dev exited with %d", code)
	}
}

func TestSystemFailedHandshakeLogsAreRateLimited(t *testing.T) {
	t.Parallel()
	edge := procs.Start(t, procs.Options{Cores: 1, Edges: 1, TLS: true}).Edges[0]
	const probeCount = 300 // simulates a load balancer's TCP health checks
	for range probeCount {
		conn, err := net.Dial("tcp", edge.HTTP)
		requireNoError(t, err)
		requireNoError(t, conn.(*net.TCPConn).CloseWrite())
		_, _ = conn.Read(make([]byte, 1)) // Read returns after the edge logs the error and closes the connection.
		conn.Close()
	}
	if lineCount := strings.Count(edge.Stderr(), "TLS handshake error"); lineCount == 0 || lineCount > probeCount/2 {
		t.Fatalf("%d connections caused %d lines", probeCount, lineCount)
	}
	waitForDroppedLines(t, edge, "rate_limit")
}
