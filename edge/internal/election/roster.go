package election

import (
	"slices"

	"github.com/cespare/xxhash/v2"
)

// Roster is an immutable member list. The leader derives each new version, and its followers
// replicate it. The zero Roster is empty and belongs to no lineage.
type Roster struct {
	lineage ID
	nextAge Age      // greater than every Age that this roster has contained
	members []Member // sorted oldest first; IDs are unique
	hashSum uint64   // the sum of the members' hashes

	attributesHashSum uint64
}

// Version is equal for equal rosters, and differs otherwise with high probability. It has two parts
// because edges that predate Attributes compute only Digest.
type Version struct {
	Digest           uint64 // covers the lineage and the members' ids, ages and statuses
	AttributesDigest uint64 // 0 if no member's attributes are known
}

// Change is a diff between two rosters.
type Change struct {
	IsSnapshot bool // start from an empty roster
	Lineage    ID
	NextAge    Age
	Put        []Member
	Removed    []ID
}

// NewRoster starts a lineage with founder as its oldest member.
func NewRoster(founder Member) Roster {
	founder.Age = 1
	return Roster{lineage: founder.ID}.Put(founder.WithStatus(Up))
}

// Lineage is the founder's id. Ages compare only within one lineage.
func (r Roster) Lineage() ID { return r.lineage }

// Members returns the members, oldest first. The caller must not change them.
func (r Roster) Members() []Member { return r.members }

// Version returns the roster's digests.
func (r Roster) Version() Version {
	return Version{r.hashSum + xxhash.Sum64String(string(r.lineage)) + uint64(r.nextAge), r.attributesHashSum}
}

// Find returns the member with the given id.
func (r Roster) Find(id ID) (Member, bool) {
	for i := range r.members {
		if r.members[i].ID == id {
			return r.members[i], true
		}
	}
	return Member{}, false
}

// FindAll returns the listed members among edges, in one pass.
func (r Roster) FindAll(edges []Member) map[ID]Member {
	isRequested := make(map[ID]bool, len(edges))
	for _, m := range edges {
		isRequested[m.ID] = true
	}
	found := make(map[ID]Member, len(edges))
	for i := range r.members {
		if id := r.members[i].ID; isRequested[id] {
			found[id] = r.members[i]
		}
	}
	return found
}

// Put adds or replaces members.
func (r Roster) Put(members ...Member) Roster {
	return r.Apply(Change{Lineage: r.lineage, NextAge: r.nextAge, Put: members})
}

// Remove removes the members with the given ids.
func (r Roster) Remove(ids ...ID) Roster {
	return r.Apply(Change{Lineage: r.lineage, NextAge: r.nextAge, Removed: ids})
}

// Apply returns r with c applied. If c.Put has two entries with one ID, the last takes precedence,
// and c.Put takes precedence over c.Removed.
func (r Roster) Apply(c Change) Roster {
	if c.IsSnapshot {
		r = Roster{}
	}
	r.lineage, r.nextAge = c.Lineage, c.NextAge
	if len(c.Put)+len(c.Removed) == 0 {
		return r
	}
	touched := make(map[ID]bool, len(c.Put)+len(c.Removed))
	updated := make([]Member, 0, len(c.Put))
	for _, m := range slices.Backward(c.Put) {
		if !touched[m.ID] {
			touched[m.ID] = true
			updated = append(updated, m)
			r.hashSum += m.computeHash()
			r.attributesHashSum += m.computeAttributesHash()
			r.nextAge = max(r.nextAge, m.Age+1)
		}
	}
	for _, id := range c.Removed {
		touched[id] = true
	}
	slices.SortFunc(updated, compareByAge)

	merged := make([]Member, 0, len(r.members)+len(updated))
	for _, m := range r.members {
		if touched[m.ID] {
			r.hashSum -= m.computeHash()
			r.attributesHashSum -= m.computeAttributesHash()
			continue
		}
		for len(updated) > 0 && updated[0].IsOlderThan(m) {
			merged, updated = append(merged, updated[0]), updated[1:]
		}
		merged = append(merged, m)
	}
	r.members = append(merged, updated...)
	return r
}

// DiffFrom returns the change that transforms the roster earlier into r.
func (r Roster) DiffFrom(earlier Roster) Change {
	if earlier.lineage != r.lineage {
		return Change{IsSnapshot: true, Lineage: r.lineage, NextAge: r.nextAge, Put: r.members}
	}
	c := Change{Lineage: r.lineage, NextAge: r.nextAge}
	var outdated []Member
	outdated, c.Put = diffMembers(earlier.members, r.members)
	kept := indexByID(c.Put)
	for _, m := range outdated {
		if _, ok := kept[m.ID]; !ok {
			c.Removed = append(c.Removed, m.ID)
		}
	}
	return c
}

// diffMembers returns the entries that are in only one of the sorted lists a and b.
func diffMembers(a, b []Member) (onlyA, onlyB []Member) {
	for len(a) > 0 && len(b) > 0 {
		switch {
		case a[0].ID == b[0].ID && a[0].Age == b[0].Age && a[0].Status == b[0].Status && a[0].Attributes.Version == b[0].Attributes.Version:
			a, b = a[1:], b[1:]
		case a[0].IsOlderThan(b[0]):
			onlyA, a = append(onlyA, a[0]), a[1:]
		default:
			onlyB, b = append(onlyB, b[0]), b[1:]
		}
	}
	return append(onlyA, a...), append(onlyB, b...)
}

func indexByID(members []Member) map[ID]Member {
	byID := make(map[ID]Member, len(members))
	for _, m := range members {
		byID[m.ID] = m
	}
	return byID
}
