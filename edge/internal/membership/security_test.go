package membership

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/edge/internal/gossip"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/transport"
)

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func issueCertificates(t testing.TB) string {
	root := t.TempDir()
	requireNoError(t, pki.Init(root, pki.Setup{Hosts: []string{formatIP(1), formatIP(2), formatIP(3)}}))
	return root
}

func loadCredentials(t testing.TB, dir ...string) *auth.Credentials {
	credentials, err := auth.Load(filepath.Join(dir...), nil)
	requireNoError(t, err)
	return credentials
}

func withCerts(t testing.TB, dir ...string) func(*Config) {
	return func(cfg *Config) { cfg.Endpoint.Credentials = loadCredentials(t, dir...) }
}

func TestGossipKeyRotationWithOfflineEdge(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		root, stale := issueCertificates(t), t.TempDir()
		requireNoError(t, os.CopyFS(stale, os.DirFS(filepath.Join(root, "edge"))))
		e := c.formCluster(3, withCerts(t, root, "edge"))
		e[2].kill()
		for _, step := range []func(string) error{pki.AddGossipKey, pki.UseGossipKey, pki.DropGossipKey} {
			requireNoError(t, step(root))
			time.Sleep(20 * time.Second)
		}
		for _, running := range e[:2] {
			if dropped := running.Stats().DroppedGossip; dropped[gossip.WrongKey] != 0 || len(running.gossip.Peers()) != 1 {
				t.Errorf("%s dropped %v and has peers %v", running.cfg.Name, dropped, running.gossip.Peers())
			}
		}

		old := c.startEdge(3, withCerts(t, stale))
		time.Sleep(30 * time.Second)
		if v := old.getView(); v.Joined || !strings.Contains(v.JoinError, "gossip key") || strings.Contains(v.JoinError, "\n") {
			t.Errorf("with the old key: joined %v, error %q", v.Joined, v.JoinError)
		}
		if e[0].Stats().DroppedGossip[gossip.WrongKey] == 0 {
			t.Error("the seed counted no wrong key")
		}
		c.waitForConvergence(0, e[:2]...)

		old.kill()
		c.waitForConvergence(time.Second, e[0], e[1], c.startEdge(3, withCerts(t, root, "edge")))
		c.expectNoLeaderChange(e[:2]...)
	})
}

func TestJoinRejectsEdgeOfAnotherCluster(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(2)
		e[1].kill()
		other := c.startEdge(2, func(cfg *Config) { cfg.Cluster = "staging" })
		time.Sleep(30 * time.Second)
		if v := other.getView(); v.Joined || !strings.Contains(v.JoinError, `cluster "doyen", not "staging"`) {
			t.Errorf("joined %v, error %q", v.Joined, v.JoinError)
		}
		c.expectMembers(e[0], "e1*:up e2:failed")
		if e[0].Stats().DroppedGossip[gossip.Foreign] == 0 {
			t.Error("the seed counted no foreign gossip")
		}
	})
}

func TestPeerServiceRequiresEdgeRoleAndValidRequest(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		root := issueCertificates(t)
		e := c.formCluster(1, withCerts(t, root, "edge"))[0]
		for role, expected := range map[string]codes.Code{"client": codes.PermissionDenied, "admin": codes.PermissionDenied, "edge": codes.InvalidArgument} {
			conn, err := transport.Endpoint{Host: c.net.Host(formatIP(2)), Credentials: loadCredentials(t, root, role)}.Connect(e.cfg.Gateway, auth.Edge)
			requireNoError(t, err)
			defer conn.Close()
			meeting, err := pb.NewPeerClient(conn).Meet(context.Background(), &pb.MeetRequest{})
			requireNoError(t, err)
			_, meetErr := meeting.Recv()
			followStream, err := pb.NewPeerClient(conn).Follow(context.Background())
			requireNoError(t, err)
			_ = followStream.Send(&pb.FollowRequest{}) // If Send fails, Recv returns the cause.
			_, followErr := followStream.Recv()
			if status.Code(meetErr) != expected || status.Code(followErr) != expected {
				t.Errorf("%s got %v and %v, expected %v", role, meetErr, followErr, expected)
			}
		}
		c.expectMembers(e, "e1*:up")
	})
}
