package main

import (
	"context"
	"net"
	"testing"

	"google.golang.org/grpc"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestOnceKeysListAndDelete(t *testing.T) {
	t.Parallel()
	r := newHarness(t)
	lease, err := r.dialClient("job").Lock(t.Context(), "invoices")
	if err != nil {
		t.Fatal(err)
	}
	for _, key := range []string{"monday", "tuesday", "a#b"} {
		if err := lease.Record(t.Context(), key); err != nil {
			t.Fatal(err)
		}
	}
	r.expectError(2, "the key is empty", "once-keys", "delete", "invoices", "") // an unset shell variable
	r.expectError(1, "no matching key", "once-keys", "delete", "invoices", "sunday")
	r.expectOutput([]string{"once-keys", "delete", "invoices", "monday"}, "Deleted 1 key of invoices.")
	if keys := r.getList("once-keys", "list"); len(keys) != 2 || keys[0]["key"] != "a#b" || keys[1]["name"] != "invoices" {
		t.Errorf("the keys are %v", keys)
	}
	r.expectOutput([]string{"once-keys", "delete", "invoices"}, "Deleted 2 keys")
	if keys := r.getList("once-keys", "list", "invoices"); len(keys) != 0 {
		t.Errorf("the keys are %v, expected none", keys)
	}
}

// oldGateway implements only Ping.
type oldGateway struct{ pb.UnimplementedGatewayServer }

func (oldGateway) Ping(context.Context, *pb.PingRequest) (*pb.PingResponse, error) {
	return new(pb.PingResponse), nil
}

func TestOnceKeysListOnOldServerAdvisesUpgrade(t *testing.T) {
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	pb.RegisterGatewayServer(server, oldGateway{})
	defer server.Stop()
	go func() { _ = server.Serve(listener) }() // A Serve failure causes the command to fail.
	r := &harness{t: t, flags: []string{"--gateway", listener.Addr().String()}}
	r.expectError(69, "upgrade the servers", "once-keys", "list")
}
