package fence

import (
	"maps"
	"slices"
	"strings"
)

const (
	pruneSampleSize = 1024 // idle locks that pruneLocks samples
	maxFloorCount   = 64   // above this count, new prefixes share the floor of ""
)

// findFloor returns the lowest epoch accepted for a resource that has no entry.
func (g *Guard) findFloor(token Token) (floor uint64) {
	if key := token.getGroupKey(); key != "" {
		if group := g.groups[key]; group != nil {
			return group.epoch
		}
		return 0
	}
	for prefix, epoch := range g.floors {
		if strings.HasPrefix(token.Resource, prefix) {
			floor = max(floor, epoch)
		}
	}
	return floor
}

// pruneLocks deletes old idle locks, and reports whether it deleted any.
//
// A lock with no entry may have been pruned, so its token must be refused below the highest pruned
// epoch, even if its lease is live. Epochs do not measure time, and a long-held lease has a low
// epoch. Three rules protect such a lease: the floor covers only the prefix that fills the guard,
// recently used entries are retained, and partitions have no floor.
func (g *Guard) pruneLocks() bool {
	var names []string
	for name, r := range g.locks {
		if r.writeCount == 0 {
			names = append(names, name)
		}
		if len(names) == pruneSampleSize {
			break
		}
	}
	if len(names) == 0 {
		return false
	}
	prefix := findCommonPrefix(names)
	if _, exists := g.floors[prefix]; !exists && len(g.floors) >= maxFloorCount {
		prefix = ""
	}
	var lastUses, epochs []uint64
	for _, name := range names {
		if r := g.locks[name]; strings.HasPrefix(name, prefix) {
			lastUses, epochs = append(lastUses, r.lastUse), append(epochs, r.highestEpoch)
		}
	}
	slices.Sort(lastUses)
	slices.Sort(epochs)
	// maxEpoch prevents one outlier epoch from becoming the floor. The two
	// quantiles sum to more than 1, so at least one sampled entry is within both limits.
	maxLastUse, maxEpoch := lastUses[len(lastUses)/2], epochs[(len(epochs)-1)*3/4]
	var floor uint64
	maps.DeleteFunc(g.locks, func(name string, r *resource) bool {
		if r.writeCount > 0 || r.lastUse > maxLastUse || r.highestEpoch > maxEpoch || !strings.HasPrefix(name, prefix) {
			return false
		}
		floor = max(floor, r.highestEpoch)
		return true
	})
	if g.Store == nil { // A Store still has the epoch of every write that ran.
		g.floors[prefix] = max(g.floors[prefix], floor)
	}
	return true
}

// prunePartitions deletes the idle partitions, and reports whether there was one. It needs a Store, which
// retains their epochs. Without it, a named group's removed names would eventually fill the guard.
func (g *Guard) prunePartitions() bool {
	if g.Store == nil {
		return false
	}
	previousCount := len(g.partitions)
	maps.DeleteFunc(g.partitions, func(_ string, r *resource) bool { return r.writeCount == 0 })
	for _, group := range g.groups {
		group.partitions = slices.DeleteFunc(group.partitions, func(r *resource) bool { return r.writeCount == 0 })
	}
	return len(g.partitions) < previousCount
}

// findCommonPrefix sorts names and returns the longest prefix that over an
// eighth of them share. It stops before a digit, which is assumed to start an id.
func findCommonPrefix(names []string) (prefix string) {
	slices.Sort(names)
	distance := min(len(names)/8+1, len(names)-1)
	for i, last := range names[distance:] {
		first, length := names[i], 0
		for length < min(len(first), len(last)) && first[length] == last[length] && (first[length] < '0' || first[length] > '9') {
			length++
		}
		if length > len(prefix) {
			prefix = first[:length]
		}
	}
	return prefix
}
