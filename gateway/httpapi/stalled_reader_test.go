package httpapi

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// pipeListener accepts connections that have no buffer, so a write blocks until the client reads.
type pipeListener chan net.Conn

func (l pipeListener) Accept() (net.Conn, error) {
	if conn, isOpen := <-l; isOpen {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l pipeListener) Close() error { close(l); return nil }
func (pipeListener) Addr() net.Addr { return new(net.TCPAddr) }

// method is a fake handler of one of the two kinds.
type method struct {
	unary  grpc.MethodHandler
	stream grpc.StreamHandler
}

func registerMethod(server grpc.ServiceRegistrar, fullMethod string, m method) {
	serviceName, methodName, _ := strings.Cut(fullMethod[1:], "/")
	service := grpc.ServiceDesc{ServiceName: serviceName}
	if m.unary != nil {
		service.Methods = []grpc.MethodDesc{{MethodName: methodName, Handler: m.unary}}
	} else {
		service.Streams = []grpc.StreamDesc{{StreamName: methodName, Handler: m.stream}}
	}
	server.RegisterService(&service, nil)
}

// servePipes serves one method, and returns a function that sends a GET on a new connection.
func servePipes(t *testing.T, fullMethod string, m method) func(path string) net.Conn {
	handlers, listener := new(sync.WaitGroup), make(pipeListener)
	conn := newLocalConn(handlers)
	registerMethod(conn, fullMethod, m)
	server := &http.Server{Handler: newAPIHandler(conn, nil), ReadHeaderTimeout: readHeaderTimeout}
	handlers.Go(func() { _ = server.Serve(listener) })
	t.Cleanup(func() { server.Close(); handlers.Wait() })
	return func(path string) net.Conn {
		clientConn, serverConn := net.Pipe()
		listener <- serverConn
		if _, err := io.WriteString(clientConn, "GET "+path+" HTTP/1.1\r\nHost: localhost\r\n\r\n"); err != nil {
			t.Fatal(err)
		}
		synctest.Wait()
		return clientConn
	}
}

func readOnce(t *testing.T, conn net.Conn) string {
	buffer := make([]byte, 4<<10)
	n, err := conn.Read(buffer)
	if err != nil {
		t.Fatal(err)
	}
	return string(buffer[:n])
}

func TestStalledWatcherBlocksSendAndIsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sentCount atomic.Int32
		var hasReturned atomic.Bool
		sendGet := servePipes(t, pb.Gateway_WatchLock_FullMethodName, method{stream: func(_ any, stream grpc.ServerStream) error {
			for stream.SendMsg(new(pb.WatchLockResponse)) == nil {
				sentCount.Add(1)
			}
			hasReturned.Store(true)
			return nil
		}})
		conn := sendGet("/v1/locks/watch?name=a")
		readOnce(t, conn) // the header
		readOnce(t, conn) // one message
		synctest.Wait()
		if count := sentCount.Load(); count != 1 {
			t.Errorf("%d sends returned after the client read one message", count)
		}
		time.Sleep(writeTimeout)
		synctest.Wait()
		if !hasReturned.Load() {
			t.Error("the handler is still running after writeTimeout")
		}
	})
}

// The read budget releases a listing when its context ends.
func TestStalledListingKeepsContextUntilWriteTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var hasEnded atomic.Bool
		sendGet := servePipes(t, pb.Gateway_ListLocks_FullMethodName, method{unary: func(_ any, ctx context.Context, _ func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			context.AfterFunc(ctx, func() { hasEnded.Store(true) })
			return &pb.ListLocksResponse{Locks: []*pb.Lock{{Value: make([]byte, 64<<10)}}}, nil
		}})
		sendGet("/v1/locks")
		if hasEnded.Load() {
			t.Error("the context ended before the response was written")
		}
		time.Sleep(writeTimeout)
		synctest.Wait()
		if !hasEnded.Load() {
			t.Error("the context has not ended after writeTimeout")
		}
	})
}
