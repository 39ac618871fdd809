package inprocess

import (
	"context"
	"errors"
	"io"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/transport"
)

type fakeGateway struct {
	pb.UnimplementedGatewayServer
	ping    func(context.Context) (*pb.PingResponse, error)
	connect func(pb.Gateway_ConnectServer) error
}

func (g fakeGateway) Ping(ctx context.Context, _ *pb.PingRequest) (*pb.PingResponse, error) {
	return g.ping(ctx)
}
func (g fakeGateway) Connect(stream pb.Gateway_ConnectServer) error { return g.connect(stream) }

func runWithGateway(t *testing.T, server fakeGateway, test func(*testing.T, pb.GatewayClient, *Isolation)) {
	synctest.Test(t, func(t *testing.T) {
		boundary := NewIsolation(nil)
		defer boundary.Close()
		conn := NewConn(Config{Boundary: boundary})
		pb.RegisterGatewayServer(conn, server)
		test(t, pb.NewGatewayClient(conn), boundary)
	})
}

func openStream(ctx context.Context, t *testing.T, gateway pb.GatewayClient) pb.Gateway_ConnectClient {
	stream, err := gateway.Connect(ctx)
	if err != nil {
		t.Fatal(err)
	}
	return stream
}

func TestStreamSharesNoMessageAndDeliversErrorLast(t *testing.T) {
	server := fakeGateway{connect: func(stream pb.Gateway_ConnectServer) error {
		time.Sleep(time.Second) // The caller modifies its request meanwhile.
		request, err := stream.Recv()
		if err != nil {
			return err
		}
		response := &pb.Replies{Replies: []*pb.Reply{{Call: request.Commands[0].Call}}}
		err = stream.Send(response)
		response.Replies[0].Call = 0
		if _, closeErr := stream.Recv(); err != nil || !errors.Is(closeErr, io.EOF) {
			return errors.Join(err, closeErr)
		}
		return errs.New(pb.Code_NOT_FOUND, "missing")
	}}
	runWithGateway(t, server, func(t *testing.T, gateway pb.GatewayClient, _ *Isolation) {
		stream, request := openStream(t.Context(), t, gateway), &pb.Commands{Commands: []*pb.Command{{Call: 7}}}
		if err := errors.Join(stream.Send(request), stream.CloseSend()); err != nil {
			t.Fatal(err)
		}
		request.Commands[0].Call = 0
		time.Sleep(time.Minute)
		if response, err := stream.Recv(); err != nil || response.Replies[0].Call != 7 {
			t.Errorf("Recv returned %v and %v, expected call 7", response, err)
		}
		if _, err := stream.Recv(); errs.GetCode(errs.FromRPC(err)) != pb.Code_NOT_FOUND {
			t.Errorf("Recv returned %v, expected NOT_FOUND", err)
		}
	})
}

func TestBlockedStreamEndsOnDeadlineOrClose(t *testing.T) {
	for _, expected := range []codes.Code{codes.DeadlineExceeded, codes.Unavailable} {
		hasReturned := false
		server := fakeGateway{connect: func(stream pb.Gateway_ConnectServer) error {
			<-stream.Context().Done()
			time.Sleep(time.Second)
			hasReturned = true
			return errs.New(pb.Code_INVALID, "interrupted")
		}}
		runWithGateway(t, server, func(t *testing.T, gateway pb.GatewayClient, boundary *Isolation) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			stream := openStream(ctx, t, gateway)
			if expected == codes.Unavailable {
				if boundary.Close(); !hasReturned {
					t.Error("Close returned before the handler")
				}
			}
			sentCount := 0
			for ; sentCount < 10 && stream.Send(new(pb.Commands)) == nil; sentCount++ {
			}
			if _, err := stream.Recv(); status.Code(err) != expected || sentCount != 1 {
				t.Errorf("the stream buffered %d requests and ended with %v, expected 1 and %v", sentCount, err, expected)
			}
			if _, err := gateway.Ping(ctx, new(pb.PingRequest)); status.Code(err) != expected {
				t.Errorf("a later call returned %v, expected %v", err, expected)
			}
		})
	}
}

func TestHandlerContextHasOnlyTheCallsOwnState(t *testing.T) {
	var handlerCtx context.Context
	server := fakeGateway{ping: func(ctx context.Context) (*pb.PingResponse, error) {
		handlerCtx = ctx
		return new(pb.PingResponse), nil
	}}
	runWithGateway(t, server, func(t *testing.T, gateway pb.GatewayClient, _ *Isolation) {
		// This is the context of a call that the application serves for a TLS peer.
		ctx := peer.NewContext(t.Context(), &peer.Peer{AuthInfo: credentials.TLSInfo{}})
		ctx = metadata.NewIncomingContext(ctx, metadata.Pairs("key", "incoming"))
		if _, err := gateway.Ping(metadata.AppendToOutgoingContext(ctx, "key", "outgoing"), new(pb.PingRequest)); err != nil {
			t.Fatal(err)
		}
		forwarded, _ := metadata.FromOutgoingContext(handlerCtx)
		if values := metadata.ValueFromIncomingContext(handlerCtx, "key"); !slices.Equal(values, []string{"outgoing"}) || len(forwarded) > 0 {
			t.Errorf("the handler received %v and would forward %v, expected [outgoing] and nothing", values, forwarded)
		}
		if caller := auth.FromContext(handlerCtx); !caller.IsAnonymous() {
			t.Errorf("the caller is %+v, expected the anonymous caller", caller)
		}
		if handlerCtx.Err() == nil {
			t.Error("the handler's context outlived the call, and would hold its read permit")
		}
	})
}

func TestOversizedRequestIsRejected(t *testing.T) {
	runWithGateway(t, fakeGateway{}, func(t *testing.T, gateway pb.GatewayClient, _ *Isolation) {
		request := &pb.AcquireLockRequest{Value: make([]byte, transport.MaxReceiveBytes)}
		if _, err := gateway.AcquireLock(t.Context(), request); status.Code(err) != codes.ResourceExhausted {
			t.Errorf("AcquireLock returned %v, expected ResourceExhausted", err)
		}
	})
}
