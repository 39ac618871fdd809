package fence

import (
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	rpc "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
)

type testService struct {
	rpc.UnimplementedTestServiceServer
	unary  func(context.Context) error
	stream func(rpc.TestService_FullDuplexCallServer) error
}

func (s testService) EmptyCall(ctx context.Context, _ *rpc.Empty) (*rpc.Empty, error) {
	return new(rpc.Empty), s.unary(ctx)
}

func (s testService) FullDuplexCall(stream rpc.TestService_FullDuplexCallServer) error {
	return s.stream(stream)
}

func buildGuardOptions(g *Guard, unfenced ...string) []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(g.UnaryServerInterceptor(unfenced...)),
		grpc.ChainStreamInterceptor(g.StreamServerInterceptor(unfenced...)),
	}
}

func (s testService) startServer(t testing.TB, listener net.Listener, opts []grpc.ServerOption) rpc.TestServiceClient {
	server := grpc.NewServer(opts...)
	rpc.RegisterTestServiceServer(server, s)
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient("passthrough:///test",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			if memory, ok := listener.(*bufconn.Listener); ok {
				return memory.DialContext(ctx)
			}
			return net.Dial("tcp", listener.Addr().String())
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(UnaryClientInterceptor()),
		grpc.WithStreamInterceptor(StreamClientInterceptor()))
	requireNoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return rpc.NewTestServiceClient(conn)
}

func newMemoryListener() net.Listener { return bufconn.Listen(1 << 16) }

func callUnary(ctx context.Context, client rpc.TestServiceClient) error {
	_, err := client.EmptyCall(ctx, new(rpc.Empty))
	return err
}

func callStream(ctx context.Context, client rpc.TestServiceClient) error {
	stream, err := client.FullDuplexCall(ctx)
	if err == nil {
		_, err = stream.Recv()
	}
	return err
}

func TestGRPCPropagatesAndChecksToken(t *testing.T) {
	for method, call := range map[string]func(context.Context, rpc.TestServiceClient) error{
		rpc.TestService_EmptyCall_FullMethodName:      callUnary,
		rpc.TestService_FullDuplexCall_FullMethodName: callStream,
	} {
		synctest.Test(t, func(t *testing.T) {
			receivedTokens := make(chan Token, 9)
			recordToken := func(ctx context.Context) error {
				token, _ := FromContext(ctx)
				receivedTokens <- token
				return nil
			}
			s := testService{unary: recordToken, stream: func(stream rpc.TestService_FullDuplexCallServer) error {
				return errors.Join(recordToken(stream.Context()), stream.Send(new(rpc.StreamingOutputCallResponse)))
			}}
			client := s.startServer(t, newMemoryListener(), buildGuardOptions(&Guard{MaxResources: 1}))
			copied := metadata.AppendToOutgoingContext(t.Context(), epochKey, "1", groupEpochKey, "1")

			requireNoError(t, call(NewContext(copied, Token{Resource: nameNeedingEscapes, Epoch: 9, GroupEpoch: 3}), client))
			stale := call(NewContext(t.Context(), Token{Resource: nameNeedingEscapes, Epoch: 8, GroupEpoch: 3}), client)
			expectStale(t, stale, Token{Resource: nameNeedingEscapes, Epoch: 8, GroupEpoch: 3}, 9)
			for code, err := range map[codes.Code]error{
				codes.FailedPrecondition: stale,
				codes.InvalidArgument:    call(t.Context(), client),
				codes.ResourceExhausted:  call(NewContext(t.Context(), Token{Resource: "other", Epoch: 1}), client),
			} {
				if status.Code(err) != code {
					t.Errorf("%s: got %v, expected %s", method, err, code)
				}
			}
			if len(receivedTokens) != 1 || <-receivedTokens != (Token{Resource: nameNeedingEscapes, Epoch: 9, GroupEpoch: 3}) {
				t.Errorf("%s: the handler did not see exactly the current token", method)
			}
			requireNoError(t, call(t.Context(), s.startServer(t, newMemoryListener(), buildGuardOptions(new(Guard), method))))
		})
	}
}

func TestGRPCHandlerStaleErrorReachesClient(t *testing.T) {
	results := make(chan error, 2)
	results <- fmt.Errorf("saving: %w", &StaleError{Token{Resource: nameNeedingEscapes, Epoch: 1}, 2})
	results <- status.Error(codes.FailedPrecondition, "the application's own")
	client := testService{unary: func(context.Context) error { return <-results }}.startServer(t, newMemoryListener(), nil)
	expectStale(t, callUnary(t.Context(), client), Token{Resource: nameNeedingEscapes, Epoch: 1}, 2)
	if err := callUnary(t.Context(), client); errors.Is(err, ErrStale) || status.Code(err) != codes.FailedPrecondition {
		t.Fatalf("got %v", err)
	}
}

func TestGRPCHigherEpochClosesOpenStream(t *testing.T) {
	const flushDuration = time.Minute // how long the handler keeps writing after its stream fails
	for name, c := range map[string]struct {
		block        func(rpc.TestService_FullDuplexCallServer) error
		keepsSending bool
		expectedWait time.Duration
	}{
		"the client keeps sending": {receiveUntilError, true, flushDuration},
		"the client stops sending": {receiveUntilError, false, drainTimeout + flushDuration},
		"the client stops reading": {sendUntilError, false, drainTimeout + flushDuration},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client := testService{
					unary: func(context.Context) error { return nil },
					stream: func(stream rpc.TestService_FullDuplexCallServer) error {
						defer time.Sleep(flushDuration)
						return c.block(stream)
					},
				}.startServer(t, newMemoryListener(), buildGuardOptions(new(Guard)))
				old, err := client.FullDuplexCall(NewContext(t.Context(), Token{Resource: "a", Epoch: 1}))
				requireNoError(t, err)
				time.Sleep(time.Hour) // Without a successor, a stream has no timeout.

				start, successor := time.Now(), make(chan error)
				go func() { successor <- callUnary(NewContext(t.Context(), Token{Resource: "a", Epoch: 2}), client) }()
				synctest.Wait()
				if c.keepsSending {
					requireNoError(t, old.Send(new(rpc.StreamingOutputCallRequest)))
				}
				requireNoError(t, <-successor)
				if waited := time.Since(start); waited != c.expectedWait {
					t.Errorf("the successor waited %s, expected %s", waited, c.expectedWait)
				}
				for err == nil {
					_, err = old.Recv()
				}
				expectStale(t, err, Token{Resource: "a", Epoch: 1}, 2)
			})
		})
	}
}

func receiveUntilError(stream rpc.TestService_FullDuplexCallServer) (err error) {
	for err == nil {
		_, err = stream.Recv()
	}
	return err
}

func sendUntilError(stream rpc.TestService_FullDuplexCallServer) (err error) {
	for err == nil {
		err = stream.Send(&rpc.StreamingOutputCallResponse{Payload: &rpc.Payload{Body: make([]byte, 1<<16)}})
	}
	return err
}

func TestGRPCStreamHandlerPanicReachesRecoveryInterceptor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		recovery := grpc.StreamInterceptor(func(server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) (err error) {
			defer func() { err = status.Errorf(codes.Internal, "%v", recover()) }()
			return handler(server, stream)
		})
		var g Guard
		client := testService{stream: func(rpc.TestService_FullDuplexCallServer) error { panic("broken") }}.startServer(t, newMemoryListener(), append(buildGuardOptions(&g), recovery))
		if err := callStream(NewContext(t.Context(), Token{Resource: "a", Epoch: 1}), client); status.Convert(err).Message() != "broken" {
			t.Fatalf("got %v", err)
		}
		requireNoError(t, g.Do(t.Context(), Token{Resource: "a", Epoch: 2}, noopWrite))
	})
}

func BenchmarkGRPCWrite(b *testing.B) {
	newWriter := func(ctx context.Context, opts []grpc.ServerOption) func() error {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		requireNoError(b, err)
		client := testService{unary: func(context.Context) error { return nil }}.startServer(b, listener, opts)
		return func() error { return callUnary(ctx, client) }
	}
	benchmarkGuardOverhead(b, newWriter(b.Context(), nil), newWriter(NewContext(b.Context(), Token{Resource: "orders#7", Epoch: 2, GroupEpoch: 1}), buildGuardOptions(new(Guard))))
}
