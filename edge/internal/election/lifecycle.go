package election

// FindLeader returns the oldest eligible member. The leader's roster marks every older member as
// failed or left, so all replicas of that roster select the same member.
func (r Roster) FindLeader() (Member, bool) {
	for _, m := range r.members {
		if m.IsEligible() {
			return m, true
		}
	}
	return Member{}, false
}

// AdmitMembers adds edges in order. If lineage is r's, an edge keeps its age even if it had been
// removed. Otherwise the edge gets nextAge, even if it once belonged to r's lineage. A listed
// edge keeps its attributes if they have a higher version.
func (r Roster) AdmitMembers(lineage ID, edges ...Member) Roster {
	known := r.FindAll(edges)
	next := r.nextAge
	var put []Member
	for _, m := range edges {
		if m.Status != Leaving {
			m.Status = Up
		}
		old, listed := known[m.ID]
		if old.Attributes.Version > m.Attributes.Version {
			m.Attributes = old.Attributes
		}
		switch {
		case listed && (lineage == r.lineage || old.Status != Failed):
			m.Age = old.Age
			if old.Status == Leaving || old.Status == Left {
				m.Status = old.Status // A delayed message must not revert a leave.
			}
		case lineage != r.lineage || m.Age == 0:
			m.Age = next
			next++
		}
		if m != old {
			known[m.ID] = m
			put = append(put, m)
		}
	}
	return r.Put(put...)
}

// Merge merges the roster of a leader that has stepped down. Members of another lineage are appended
// in their own order. Within one lineage Merge is idempotent and order-independent.
func (r Roster) Merge(other Roster) Roster {
	var live []Member
	for _, m := range other.members {
		if m.Status.IsLive() {
			live = append(live, m)
		}
	}
	if other.lineage != r.lineage {
		return r.AdmitMembers(other.lineage, live...)
	}

	c := Change{Lineage: r.lineage, NextAge: max(r.nextAge, other.nextAge)}
	for _, m := range other.members {
		if m.Status == Left {
			c.Put = append(c.Put, m)
		}
	}
	// An edge that was paused must not restore members that were removed meanwhile.
	remote := indexByID(other.members)
	for _, m := range r.members {
		if _, listed := remote[m.ID]; !listed && m.Status == Failed && m.Age < other.nextAge {
			c.Removed = append(c.Removed, m.ID)
		}
	}
	return r.Apply(c).AdmitMembers(r.lineage, live...)
}

// MarkUnreachable changes each member that matches isUnreachable from Up to Failed, or from Leaving to
// Left.
func (r Roster) MarkUnreachable(isUnreachable func(Member) bool) Roster {
	var put []Member
	for _, m := range r.members {
		switch {
		case m.Status == Up && isUnreachable(m):
			put = append(put, m.WithStatus(Failed))
		case m.Status == Leaving && isUnreachable(m):
			put = append(put, m.WithStatus(Left))
		}
	}
	return r.Put(put...)
}

// PromoteSuccessor returns successor's initial roster as leader, in which every older eligible member
// is marked unreachable.
func (r Roster) PromoteSuccessor(successor Member) Roster {
	return r.MarkUnreachable(func(m Member) bool { return !m.NoLead && m.IsOlderThan(successor) })
}

// ListReplacedIDs returns the failed and left members whose name or gossip address a younger live
// member now has: previous instances of a restarted edge.
func (r Roster) ListReplacedIDs() []ID {
	var replaced []ID
	// The maps hold only the keys of failed and left members, which are usually few.
	names, addresses := make(map[string]Age), make(map[string]Age)
	for _, m := range r.members {
		if !m.Status.IsLive() {
			names[m.Name], addresses[m.Gossip] = 0, 0
		}
	}
	for _, m := range r.members {
		if _, isListed := names[m.Name]; isListed && m.Status.IsLive() {
			names[m.Name] = m.Age
		}
		if _, isListed := addresses[m.Gossip]; isListed && m.Status.IsLive() {
			addresses[m.Gossip] = m.Age
		}
	}
	for _, m := range r.members {
		if !m.Status.IsLive() && max(names[m.Name], addresses[m.Gossip]) > m.Age {
			replaced = append(replaced, m.ID)
		}
	}
	return replaced
}

// Transition is a change of one member's status or attributes. From is zero for an added member, and
// Member.Status is zero for a removed one.
type Transition struct {
	Member           Member
	From             Status
	HasNewAttributes bool // the member was already listed, with other roles or tags
}

// ListTransitions returns the changes from the roster earlier to r.
func (r Roster) ListTransitions(earlier Roster) []Transition {
	outdated, updated := diffMembers(earlier.members, r.members)
	before, after := indexByID(outdated), indexByID(updated)
	var transitions []Transition
	for _, m := range outdated {
		if _, kept := after[m.ID]; !kept {
			transitions = append(transitions, Transition{Member: m.WithStatus(0), From: m.Status})
		}
	}
	for _, m := range updated {
		old, wasListed := before[m.ID]
		hasNewAttributes := wasListed && (old.Attributes.roles != m.Attributes.roles || old.Attributes.tags != m.Attributes.tags)
		if old.Status != m.Status || hasNewAttributes {
			transitions = append(transitions, Transition{m, old.Status, hasNewAttributes})
		}
	}
	return transitions
}
