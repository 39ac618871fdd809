package edge_test

import (
	"log/slog"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/edge"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

func TestClientHasOnlyTheEdgeRole(t *testing.T) {
	certsDirectory := filepath.Join(t.TempDir(), "certs")
	if err := pki.Init(certsDirectory, pki.Setup{}); err != nil {
		t.Fatal(err)
	}
	node, err := edge.Start(t.Context(), edge.Config{Certs: filepath.Join(certsDirectory, "edge"), Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()
	conn := node.Client().Conn()
	if _, err := pb.NewGatewayClient(conn).Ping(t.Context(), new(pb.PingRequest)); err != nil {
		t.Errorf("Ping returned %v, expected nil", err)
	}
	if _, err := pb.NewCoreClient(conn).CoreMembers(t.Context(), new(pb.CoreMembersRequest)); status.Code(err) != codes.PermissionDenied {
		t.Errorf("CoreMembers returned %v, expected PermissionDenied", err)
	}
	if _, err := pb.NewCoreClient(conn).Backup(t.Context(), new(pb.BackupRequest)); status.Code(err) != codes.PermissionDenied {
		t.Errorf("Backup returned %v, expected PermissionDenied", err)
	}
}
