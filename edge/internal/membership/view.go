package membership

import (
	"slices"

	"github.com/doyen/doyen/edge/internal/election"
	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// Member is one edge in this edge's View.
type Member struct {
	election.Member
	IsLeader   bool
	LeaderName string // the name of this member's leader; empty if unknown
}

// Proto converts m to its API message.
func (m Member) Proto() *pb.Member {
	out := encodeMember(m.Member)
	out.Doyen, out.Follows = m.IsLeader, m.LeaderName
	return out
}

// View is an immutable snapshot of the cluster, as seen by one edge.
type View struct {
	Self    Member
	Members []Member // oldest first; only Self until this edge is admitted
	Leader  Member   // zero while unknown
	NextHop Member   // the leader or a relay; Self at the leader; zero while unknown

	IsLeader     bool
	Leadership   uint64 // incremented each time this edge becomes the leader
	IsSuccessor  bool   // this leader replaced another, and did not bootstrap the cluster
	ContactCount int    // on the leader, the edges with a recent heartbeat reply, itself included; otherwise 0

	RoleLeaderships []RoleLeadership // the roles of which this edge is the oldest member

	IsPlanner bool // this edge should plan the fenced groups
	Joined    bool // this edge has contacted another edge, or is its own only seed
	Converged bool // every live member follows the leader and has its member list
	Stable    bool // converged for stabilizationTicks, or maxUnstableTicks have elapsed

	JoinError string // while not Joined, why the latest attempt failed
}

type viewSnapshot struct {
	view    View
	version election.Version
	summary summary
	changed chan struct{}
}

// View returns the current view, and a channel that closes at the next change.
func (n *Node) View() (View, <-chan struct{}) {
	p := n.published.Load()
	return p.view, p.changed
}

// summary is the leader's state other than the roster. The zero value means no leader.
type summary struct {
	leaderID       election.ID
	followerBitmap string // one bit for each member of the roster
	planner        election.ID
	converged      bool
	stable         bool
	mergeCount     uint64
	lastMergedName string
}

func (s summary) isFollower(i int) bool {
	return i/8 < len(s.followerBitmap) && s.followerBitmap[i/8]&(1<<(i%8)) != 0
}

// applyRoster installs the leader's roster and summary. roster must contain the leader and this edge.
// The caller must hold mu.
func (n *Node) applyRoster(roster election.Roster, s summary) {
	leader, _ := roster.Find(s.leaderID)
	n.recordEvents(roster, s, leader)
	n.recordRoster(roster)
	n.roster, n.summary, n.lastLeader = roster, s, leader
	attributes := n.self.Attributes // The roster's copy may be older, or unknown.
	n.self, _ = roster.Find(n.id)
	n.self.Attributes = attributes
	if n.leaving && n.self.Status == election.Up {
		n.self.Status = election.Leaving
	}
	n.joined = n.joined || len(roster.Members()) > 1
	n.publishView()
}

// publishView replaces the view if it has changed. The caller must hold mu.
func (n *Node) publishView() {
	old := n.published.Load()
	v := View{
		Self:       Member{Member: n.self},
		Leadership: n.leadershipCount,
		IsPlanner:  n.summary.planner == n.id && n.reachesCore,
		Joined:     n.joined,
		Converged:  n.summary.converged,
		Stable:     n.summary.stable,

		RoleLeaderships: n.updateRoleLeaderships(),
	}
	if !n.joined {
		v.JoinError = n.joinError
	}
	if n.summary.leaderID != "" {
		v.Leader = Member{Member: n.lastLeader, IsLeader: true, LeaderName: n.lastLeader.Name}
		v.NextHop, v.Self.LeaderName = v.Leader, v.Leader.Name
	}
	if n.leadership != nil {
		v.IsLeader, v.Self.IsLeader, v.IsSuccessor, v.ContactCount = true, true, n.leadership.isSuccessor, n.leadership.contactCount
	}
	if n.upstream != nil && n.upstream.nextHop.ID != v.Leader.ID {
		v.NextHop = Member{Member: n.upstream.nextHop, LeaderName: v.Leader.Name}
	}

	previous := old.view
	if old.version == n.roster.Version() && old.summary.followerBitmap == n.summary.followerBitmap && previous.Self == v.Self && previous.Leader == v.Leader {
		if old.summary == n.summary && previous.NextHop == v.NextHop && previous.ContactCount == v.ContactCount &&
			previous.Leadership == v.Leadership && previous.IsPlanner == v.IsPlanner && previous.Joined == v.Joined && previous.JoinError == v.JoinError &&
			slices.Equal(previous.RoleLeaderships, v.RoleLeaderships) {
			return
		}
		v.Members = previous.Members
	} else {
		v.Members = n.listMembers(v)
	}
	n.published.Store(&viewSnapshot{v, n.roster.Version(), n.summary, make(chan struct{})})
	close(old.changed)
}

func (n *Node) listMembers(v View) []Member {
	if n.self.Age == 0 {
		return []Member{v.Self}
	}
	members := make([]Member, len(n.roster.Members()))
	for i, m := range n.roster.Members() {
		members[i] = Member{Member: m, IsLeader: m.ID == v.Leader.ID}
		if m.ID == n.id {
			members[i] = v.Self
		} else if n.summary.isFollower(i) {
			members[i].LeaderName = v.Leader.Name
		}
	}
	return members
}
