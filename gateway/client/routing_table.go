package client

import (
	"maps"
	"slices"

	"github.com/doyen/doyen/proto/assignment"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/keyhash"
)

// A routingTable shares its unchanged pages and name shards with the previous revision.
const (
	pageSize       = 256
	nameShardCount = 256
)

type route struct {
	owner   Owner
	standby Standby
}

var missingRoute = route{owner: Owner{Partition: -1}}

// routingTable is an immutable revision of a group's owners.
type routingTable struct {
	rowCount   int
	pages      []*[pageSize]route
	nameShards []map[string]int // the index of each name; nil unless the group is named
	isStale    bool
	replaced   chan struct{} // closed when a later revision is published
}

func (r *routingTable) isNamed() bool { return r.nameShards != nil }

func (r *routingTable) getRoute(index int) *route {
	return &r.pages[uint(index)/pageSize][uint(index)%pageSize]
}

func (r *routingTable) findRoute(key string) *route {
	if r.isNamed() {
		if index, found := r.nameShards[keyhash.FindPartition(key, nameShardCount)][key]; found {
			return r.getRoute(index)
		}
	} else if r.rowCount > 0 {
		return r.getRoute(keyhash.FindPartition(key, r.rowCount))
	}
	return &missingRoute
}

// applyUpdate returns the revision that matches source, to which parts have just been applied.
func (r routingTable) applyUpdate(source *assignment.Table, parts []*pb.Update) *routingTable {
	isReset := needsReset(source, parts, r.rowCount, r.isNamed())
	if isReset {
		r = routingTable{}
		if source.IsNamed() {
			r.nameShards = make([]map[string]int, nameShardCount)
		}
	}
	sharedPages := r.pages
	r.rowCount, r.isStale, r.pages, r.nameShards = len(source.Holders), false, slices.Clone(r.pages), slices.Clone(r.nameShards)
	for len(r.pages)*pageSize < r.rowCount {
		r.pages = append(r.pages, new([pageSize]route))
	}
	var isShardCopied [nameShardCount]bool
	editShard := func(name string) map[string]int {
		i := keyhash.FindPartition(name, nameShardCount)
		if !isShardCopied[i] {
			shard := make(map[string]int, len(r.nameShards[i])+1)
			maps.Copy(shard, r.nameShards[i])
			r.nameShards[i], isShardCopied[i] = shard, true
		}
		return r.nameShards[i]
	}
	for p := range iterateChangedRows(source, parts, isReset) {
		standby := source.Worker(source.Standbys[p]).GetSpec()
		previous, next := *r.getRoute(p), route{getOwner(source, p), Standby{standby.GetName(), standby.GetAddress()}}
		if next == previous {
			continue
		}
		if i := p / pageSize; i < len(sharedPages) && r.pages[i] == sharedPages[i] {
			r.pages[i] = new(*sharedPages[i])
		}
		*r.getRoute(p) = next
		if name := previous.owner.Name; name != next.owner.Name {
			if _, stillExists := source.FindName(name); name != "" && !stillExists {
				delete(editShard(name), name)
			}
			if next.owner.Name != "" {
				editShard(next.owner.Name)[next.owner.Name] = p
			}
		}
	}
	return &r
}
