// Package election implements age assignment, the member lifecycle and leader selection. It is
// pure: it reads no clock, draws no random number and touches no network, and
// its results never depend on map order. It is not stable API.
package election

import (
	"cmp"
	"encoding/binary"
	"strconv"

	"github.com/cespare/xxhash/v2"
)

// ID identifies one process instance of an edge.
type ID string

// Age is the join sequence number that the leader assigns. Lower is older, and zero means not yet
// admitted. Both sides of a network partition may assign the same Age, so ID breaks ties.
type Age uint64

// Status is a member's lifecycle state. The values match pb.MemberStatus.
type Status uint8

// The normal transitions are Joining, Up, Leaving, Left. An unreachable member becomes Failed, and
// Up again if it reconnects.
const (
	Joining Status = iota + 1
	Up
	Leaving
	Left
	Failed
)

// String returns the status name used in member listings.
func (s Status) String() string {
	if s < Joining || s > Failed {
		return "status " + strconv.Itoa(int(s))
	}
	return [...]string{"joining", "up", "leaving", "left", "failed"}[s-Joining]
}

// IsLive reports whether s is Up or Leaving.
func (s Status) IsLive() bool { return s == Up || s == Leaving }

// Member is one edge.
type Member struct {
	ID      ID
	Name    string
	Zone    string
	Gateway string
	Gossip  string
	Age     Age
	Status  Status
	NoLead  bool

	Attributes Attributes
}

// IsEligible reports whether the member may be the leader, or bootstrap a cluster.
func (m Member) IsEligible() bool { return !m.NoLead && (m.Status == Up || m.Status == Joining) }

// EstimateBytes returns about the size of the member's encoding.
func (m Member) EstimateBytes() int {
	const framingBytes = 32
	return framingBytes + len(m.ID) + len(m.Name) + len(m.Zone) + len(m.Gateway) + len(m.Gossip) + len(m.Attributes.roles) + len(m.Attributes.tags)
}

// IsOlderThan reports whether m sorts before other by Age, then ID. Both must be of one lineage.
func (m Member) IsOlderThan(other Member) bool { return compareByAge(m, other) < 0 }

// WithStatus returns a copy of m with the given status.
func (m Member) WithStatus(status Status) Member {
	m.Status = status
	return m
}

func compareByAge(a, b Member) int {
	if a.Age != b.Age {
		return cmp.Compare(a.Age, b.Age)
	}
	return cmp.Compare(a.ID, b.ID)
}

// computeAttributesHash hashes ID and the version of Attributes. It is 0 if they are unknown.
func (m Member) computeAttributesHash() uint64 {
	if m.Attributes.Version == 0 {
		return 0
	}
	var buffer [64]byte
	return xxhash.Sum64(append(binary.BigEndian.AppendUint64(buffer[:0], m.Attributes.Version), m.ID...))
}

// computeHash hashes ID, Age and Status. Edges of every release must compute the same value.
func (m Member) computeHash() uint64 {
	var buffer [64]byte
	text := binary.BigEndian.AppendUint64(buffer[:0], uint64(m.Age))
	return xxhash.Sum64(append(append(text, byte(m.Status)), m.ID...))
}
