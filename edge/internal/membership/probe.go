package membership

import (
	"context"
	"net/netip"

	"google.golang.org/grpc"

	"github.com/doyen/doyen/edge/internal/election"
	"github.com/doyen/doyen/proto/auth"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// probe is one Meet RPC. Each uses a new connection, because an existing one may still be in reconnect
// backoff after a fault has ended.
type probe struct {
	addr   string
	cancel context.CancelFunc
}

// probeResult is one response to a probe. The final result has either err or a state with a leader; in
// the second case the receiver must close conn.
type probeResult struct {
	probe           *probe
	err             error
	state           election.State
	hasOlderLineage bool // the arbiter's result for the peer's lineage
	conn            *grpc.ClientConn
}

func (r probeResult) closeConn() {
	if r.conn != nil {
		r.conn.Close()
	}
}

// runProbe calls Meet and passes each result to deliver.
func (n *Node) runProbe(ctx context.Context, p *probe, isReverse bool, deliver func(probeResult)) {
	conn, err := n.cfg.Endpoint.Connect(p.addr, auth.Edge)
	if err != nil {
		deliver(probeResult{probe: p, err: err})
		return
	}
	request := &pb.MeetRequest{ElectionState: encodeElectionState(n.cfg.Cluster, n.getElectionState()), IsReverseProbe: isReverse}
	stream, err := pb.NewPeerClient(conn).Meet(ctx, request)
	for err == nil {
		result := probeResult{probe: p}
		if err = n.readProbeResult(stream, &result); err != nil {
			break
		}
		if result.state.HasLeader() {
			result.conn = conn
			deliver(result)
			return
		}
		deliver(result)
	}
	conn.Close()
	deliver(probeResult{probe: p, err: err})
}

func (n *Node) readProbeResult(stream pb.Peer_MeetClient, result *probeResult) error {
	response, err := stream.Recv()
	if err != nil {
		return err
	}
	if result.state, err = decodeElectionState(n.cfg.Cluster, response.ElectionState); err != nil {
		return err
	}
	own := n.getElectionState()
	result.hasOlderLineage = response.HasOlderLineage
	if own.IsArbiter(result.state) {
		result.hasOlderLineage = !own.HasOlderLineage(result.state)
	}
	// A peer of another lineage must also be reachable by gossip. Otherwise an edge with the wrong gossip
	// key could join by reusing a failed member's address.
	if peer := result.state.Self; result.state.Lineage != own.Lineage && !n.gossip.HasPeer(string(peer.ID)) {
		return n.joinGossip(netip.MustParseAddrPort(peer.Gossip)) // decodeMember has validated peer.Gossip.
	}
	return nil
}
