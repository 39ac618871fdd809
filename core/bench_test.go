package core

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/core/internal/consensus"
	"github.com/doyen/doyen/core/internal/peering"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/transport"
)

// submitFunc sends commands to a core as one frame, and returns the last reply.
type submitFunc func(...*pb.Command) *pb.Reply

func dialLoopback(t testing.TB, n *Node) submitFunc {
	check := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	conn, err := transport.Endpoint{}.Connect(n.Addr())
	check(err)
	t.Cleanup(func() { _ = conn.Close() })
	stream, err := pb.NewAuthorityClient(conn).Submit(t.Context())
	check(err)
	return func(commands ...*pb.Command) (last *pb.Reply) {
		check(stream.Send(&pb.Commands{Commands: commands}))
		for pendingCount := len(commands); pendingCount > 0; {
			frame, err := stream.Recv()
			check(err)
			for _, last = range frame.GetReplies() {
				check(errs.FromReply(last))
				pendingCount--
			}
		}
		return last
	}
}

// BenchmarkRestart measures a single core with 1,000,000 leases from a crash until it is ready.
func BenchmarkRestart(b *testing.B) {
	const sessions, locks = 1000, 1000
	dir := b.TempDir()
	n := startOnLoopback(b, dir)
	send := dialLoopback(b, n)
	var renewals []*pb.Command
	for s := range sessions {
		id := send.openSession()
		renewals = append(renewals, newRenewCommand(id))
		var commands []*pb.Command
		for lockIndex := range uint64(locks) {
			commands = append(commands, &pb.Command{Session: id, Key: sessionKey, Op: &pb.Command_Acquire{Acquire: &pb.Acquire{Name: fmt.Sprintf("lock-%d-%d", s, lockIndex), Request: lockIndex + 1}}})
		}
		send(commands...)
		if s%50 == 0 {
			send(renewals...)
		}
	}
	for b.Loop() {
		n.Kill()
		n = startOnLoopback(b, dir)
	}
	dialLoopback(b, n)(renewals...) // fails if a session was lost
	b.ReportMetric(float64(measureDiskUsage(dir))/(1<<20), "MiB-on-disk")
}

func (send submitFunc) openSession() uint64 {
	return send(&pb.Command{Key: sessionKey, Op: &pb.Command_Open{Open: &pb.Open{Name: "bench", Ttl: durationpb.New(limits.DefaultMaxTTL)}}}).GetSession()
}

func newRenewCommand(session uint64) *pb.Command {
	return &pb.Command{Session: session, Key: sessionKey, Op: &pb.Command_Renew{Renew: &pb.Renew{}}}
}

// startThreeCores returns three cores on loopback, the leader first.
func startThreeCores(b *testing.B) []*Node {
	first := startOnLoopback(b, b.TempDir())
	return []*Node{first, startOnLoopback(b, b.TempDir(), first.Addr()), startOnLoopback(b, b.TempDir(), first.Addr())}
}

// BenchmarkCommit measures the commit latency of one caller on three cores.
func BenchmarkCommit(b *testing.B) {
	send := dialLoopback(b, startThreeCores(b)[0])
	renew := newRenewCommand(send.openSession())
	for b.Loop() {
		send(renew)
	}
}

// BenchmarkFailover measures the time from a leader crash to the next commit, on three cores.
func BenchmarkFailover(b *testing.B) {
	nodes, leader := startThreeCores(b), 0
	renew := newRenewCommand(dialLoopback(b, nodes[leader]).openSession())
	for b.Loop() {
		dead := leader
		nodes[dead].Kill()
		if !consensus.WaitUntil(b.Context(), time.Minute, func() bool { leader = slices.IndexFunc(nodes, (*Node).Leading); return leader >= 0 }) {
			b.Fatal(peering.ErrNoLeader)
		}
		dialLoopback(b, nodes[leader])(renew)
		b.StopTimer()
		nodes[dead] = startOnLoopback(b, nodes[dead].cfg.Dir)
		b.StartTimer()
	}
}
