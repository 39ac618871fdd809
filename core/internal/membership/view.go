// Package membership makes the core's membership decisions: bootstrap, admission, removal and the choice of
// an election candidate. Each is a pure function of the cores' statuses.
package membership

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

const (
	// MaxLag is how many entries a core may be behind and still count as caught up.
	MaxLag = 256
	// MaxMembers allows two replacement cores in a cluster of seven.
	MaxMembers = 9
)

// ID is a Raft id: a core's name, '#', and the serial of its data directory.
type ID string

// NewID joins a name and a serial.
func NewID(name, serial string) ID { return ID(name + "#" + serial) }

// Name is the core's --name.
func (id ID) Name() string {
	name, _, _ := strings.Cut(string(id), "#")
	return name
}

// Address is a core's id and its two network addresses. Raft stores it as the server address, so every
// connection carries the id of its intended peer.
type Address struct {
	ID           ID
	Listen, Raft string
}

// NewAddress returns the address that a core reports in status s.
func NewAddress(s *pb.CoreStatus) Address {
	return Address{ID: ID(s.GetId()), Listen: s.GetAddress(), Raft: s.GetRaftAddress()}
}

func (a Address) String() string { return a.Raft + " " + a.Listen + " " + string(a.ID) }

// ParseAddress reverses String.
func ParseAddress(text string) Address {
	raft, rest, _ := strings.Cut(text, " ")
	listen, id, _ := strings.Cut(rest, " ")
	return Address{ID: ID(id), Listen: listen, Raft: raft}
}

// Member is a server in Raft's configuration, with its last known status.
type Member struct {
	Address
	Voter bool
	// Status is the core's latest response, or nil if it has never responded.
	Status *pb.CoreStatus
	// ProbeErr is the failure of the latest probe, or nil.
	ProbeErr error
}

// ComputeLag returns the number of entries up to commitIndex that m is not known to store.
func (m Member) ComputeLag(commitIndex uint64) uint64 {
	return commitIndex - min(commitIndex, m.Status.GetLastIndex())
}

// DescribeProblem returns the reason that m is unhealthy, or "".
func (m Member) DescribeProblem(commitIndex uint64) string {
	switch {
	case m.ProbeErr != nil:
		return m.ProbeErr.Error()
	case m.Status.GetFault() != "":
		return m.Status.GetFault()
	case m.Status.GetLeaderless():
		return "has no core leader: check that the cores reach each other's --raft addresses"
	case !m.Status.GetCaughtUp() || m.ComputeLag(commitIndex) > MaxLag:
		return "is catching up"
	}
	return ""
}

// View is the membership as observed by one core.
type View struct {
	Members []Member
	// CommitIndex is the observer's commit index, read before it probed the members.
	CommitIndex uint64
}

// FindMember returns the member whose name or id is nameOrID.
func (v View) FindMember(nameOrID string) (Member, bool) {
	for _, m := range v.Members {
		if string(m.ID) == nameOrID || m.ID.Name() == nameOrID {
			return m, true
		}
	}
	return Member{}, false
}

// IsHealthy reports whether m is reachable, has no fault and is caught up.
func (v View) IsHealthy(m Member) bool { return m.DescribeProblem(v.CommitIndex) == "" }

// ComputeCommonFormat returns the highest ledger format that every member supports. It returns zero if a
// member is unreachable, because that member may restart with any release.
func (v View) ComputeCommonFormat() uint32 {
	if len(v.Members) == 0 || slices.ContainsFunc(v.Members, func(m Member) bool { return m.ProbeErr != nil }) {
		return 0
	}
	return slices.MinFunc(v.Members, func(a, b Member) int { return cmp.Compare(a.Status.GetFormat(), b.Status.GetFormat()) }).Status.GetFormat()
}

// CheckRemoval returns an error if the voters other than removed have no healthy majority.
func (v View) CheckRemoval(removed Member) error {
	voterCount, healthyCount := 0, 0
	var unhealthyNames []string
	for _, m := range v.Members {
		if !m.Voter || m.ID == removed.ID {
			continue
		}
		voterCount++
		if v.IsHealthy(m) {
			healthyCount++
		} else {
			unhealthyNames = append(unhealthyNames, m.ID.Name())
		}
	}
	switch {
	case voterCount == 0:
		return errs.New(pb.Code_CONFLICT, "%s is the only voter: add another core before removing it", removed.ID.Name())
	case removed.Voter && healthyCount <= voterCount/2:
		return errs.New(pb.Code_CONFLICT, "removing %s would leave %d healthy of %d voters, which is no majority: repair or remove %s first",
			removed.ID.Name(), healthyCount, voterCount, strings.Join(unhealthyNames, ", "))
	}
	return nil
}

// CheckAdmission returns an error unless joiner may become a member. Names are unique, so joiner replaces an
// unreachable member of the same name, whose id is returned.
//
// joiner must be empty, unless its log came from this cluster and it is still joining: a leader can add a
// core, replicate to it, and lose leadership before the configuration change commits.
func (v View) CheckAdmission(joiner *pb.CoreStatus, clusterID string, activeFormat uint32) (replacedID ID, err error) {
	name := ID(joiner.GetId()).Name()
	existing, isNameTaken := v.FindMember(name)
	isResuming := joiner.GetJoining() && clusterID != "" && joiner.GetClusterId() == clusterID
	switch {
	case joiner.GetLastIndex() > 0 && !isResuming:
		return "", errs.New(pb.Code_CONFLICT, "%s holds a log but is not a member: empty its data directory to let it join", name)
	case joiner.GetFormat() < activeFormat:
		return "", errs.New(pb.Code_CONFLICT, "the cluster uses ledger format %d and %s supports %d: upgrade it", activeFormat, name, joiner.GetFormat())
	case isNameTaken && existing.ProbeErr == nil:
		return "", errs.New(pb.Code_CONFLICT, "a core named %s is running at %s: choose another --name", name, existing.Listen)
	case isNameTaken:
		return existing.ID, v.CheckRemoval(existing)
	case len(v.Members) >= MaxMembers:
		return "", errs.New(pb.Code_LIMIT, "the cluster has %d cores, which is the limit: remove one first", MaxMembers)
	}
	return "", nil
}

// SelectCandidate returns the core that should start an election immediately, if a majority of voters have
// no leader and no reachable voter is leading. Every core selects the voter with the longest log, which
// avoids split votes. The choice affects only latency; Raft decides the election.
func (v View) SelectCandidate() (ID, bool) {
	var best Member
	voterCount, leaderlessCount := 0, 0
	for _, m := range v.Members {
		if !m.Voter {
			continue
		}
		voterCount++
		if m.ProbeErr != nil || m.Status.GetFault() != "" {
			continue
		}
		if m.Status.GetLeading() {
			return "", false
		}
		if m.Status.GetLeaderless() {
			leaderlessCount++
		}
		if best.ID == "" || hasLongerLog(m, best) {
			best = m
		}
	}
	return best.ID, leaderlessCount > voterCount/2 && best.Status.GetLeaderless()
}

// SelectTransferTarget returns the healthy voter, other than leader, with the longest log.
func (v View) SelectTransferTarget(leader ID) (best Member, found bool) {
	for _, m := range v.Members {
		if m.Voter && m.ID != leader && v.IsHealthy(m) && (!found || hasLongerLog(m, best)) {
			best, found = m, true
		}
	}
	return best, found
}

func hasLongerLog(a, b Member) bool {
	return cmp.Or(cmp.Compare(a.Status.GetLastIndex(), b.Status.GetLastIndex()), cmp.Compare(b.ID, a.ID)) > 0
}

// DescribeMember converts m to its API representation.
func (v View) DescribeMember(m Member) *pb.CoreMember {
	return &pb.CoreMember{
		Name: m.ID.Name(), Id: string(m.ID), Address: m.Listen, RaftAddress: m.Raft,
		Leader: m.ProbeErr == nil && m.Status.GetLeading(), Voter: m.Voter,
		Healthy: v.IsHealthy(m), Problem: m.DescribeProblem(v.CommitIndex), Lag: m.ComputeLag(v.CommitIndex), Format: m.Status.GetFormat(),
	}
}

// PeerResponse is the result of a status exchange with Addr.
type PeerResponse struct {
	Addr   string
	Status *pb.CoreStatus // nil if Err is set
	Err    error
}

// ApplyResponses returns m with Status and ProbeErr updated from responses.
func (m Member) ApplyResponses(responses []PeerResponse) Member {
	if i := slices.IndexFunc(responses, func(response PeerResponse) bool { return response.Status.GetId() == string(m.ID) }); i >= 0 {
		m.Status, m.ProbeErr = responses[i].Status, nil
		return m
	}
	m.ProbeErr = fmt.Errorf("does not answer at %s", m.Listen)
	for _, response := range responses {
		switch {
		case response.Addr != m.Listen:
		case response.Err != nil:
			m.ProbeErr = fmt.Errorf("does not answer at %s: %w", m.Listen, response.Err)
		default:
			m.ProbeErr = fmt.Errorf("another core, %s, answers at %s", response.Status.GetId(), m.Listen)
		}
	}
	return m
}
