package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/doyen/doyen/gateway/client"
)

// finalCopyTimeout bounds the copy of the last changes, during which the partition serves nothing.
const finalCopyTimeout = time.Second

// shard is one partition's counts.
type shard struct {
	mu      sync.Mutex
	entries map[string]entry
	version int // increases with each hit

	source, sourceAddress string // the holder that prepareShard copied
}

type entry struct{ Count, Version int }

func (s *shard) incrementCount(key string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.version++
	s.entries[key] = entry{s.entries[key].Count + 1, s.version}
	return s.entries[key].Count
}

// listChanges returns the entries that changed after version.
func (s *shard) listChanges(version int) map[string]entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	changes := map[string]entry{}
	for key, e := range s.entries {
		if e.Version > version {
			changes[key] = e
		}
	}
	return changes
}

// shardStore moves shards between instances in two steps. The target copies all counts while the
// holder still serves, and after the grant only those that changed meanwhile.
type shardStore struct {
	transport http.RoundTripper
	prepared  [partitionCount]atomic.Pointer[shard]
	exported  [partitionCount]atomic.Pointer[shard] // held now, or released within lingerDuration
}

// prepareShard is the first step. The holder is revoked when it returns.
func (store *shardStore) prepareShard(ctx context.Context, move *client.Preparation) error {
	s := &shard{entries: map[string]entry{}, source: move.Holder, sourceAddress: move.HolderAddress}
	if err := store.copyChanges(ctx, move.ID, s); err != nil {
		return err
	}
	store.prepared[move.ID].Store(s)
	context.AfterFunc(move.Lifetime(), func() { store.prepared[move.ID].CompareAndSwap(s, nil) })
	return nil
}

// openShard is the second step. After a failover nothing was prepared, and the shard is empty.
func (store *shardStore) openShard(ctx context.Context, claim *client.Claim) *shard {
	s := store.prepared[claim.ID].Swap(nil)
	if previous, isClean := claim.Previous(); s == nil {
		s = &shard{entries: map[string]entry{}}
	} else if isClean && previous == s.source {
		ctx, cancel := context.WithTimeout(ctx, finalCopyTimeout)
		defer cancel()
		if err := store.copyChanges(ctx, claim.ID, s); err != nil {
			slog.Warn("the hits since the preparation are lost", "partition", claim.ID, "error", err)
		}
	}
	store.exported[claim.ID].Store(s)
	return s
}

// closeShard keeps s for long enough that the next holder can copy its last changes.
func (store *shardStore) closeShard(partition int, s *shard) {
	time.AfterFunc(lingerDuration, func() { store.exported[partition].CompareAndSwap(s, nil) })
}

// copyChanges updates s, which is not serving yet, from its source.
func (store *shardStore) copyChanges(ctx context.Context, partition int, s *shard) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprintf("http://%s/shards/%d?after=%d", s.sourceAddress, partition, s.version), nil)
	if err != nil {
		return err
	}
	response, err := store.transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("GET %s: %s", request.URL, response.Status)
	}
	var changes map[string]entry
	if err := json.NewDecoder(response.Body).Decode(&changes); err != nil {
		return err
	}
	for key, e := range changes {
		s.entries[key], s.version = e, max(s.version, e.Version)
	}
	return nil
}

func (store *shardStore) handleExport(w http.ResponseWriter, r *http.Request) {
	partition, partitionErr := strconv.ParseUint(r.PathValue("partition"), 10, 32)
	version, versionErr := strconv.Atoi(r.FormValue("after"))
	if partitionErr != nil || versionErr != nil || partition >= partitionCount {
		http.Error(w, fmt.Sprintf("expected /shards/PARTITION?after=VERSION, with a partition below %d", partitionCount), http.StatusBadRequest)
		return
	}
	s := store.exported[partition].Load()
	if s == nil {
		http.NotFound(w, r)
		return
	}
	_ = json.NewEncoder(w).Encode(s.listChanges(version)) // the caller detects a truncated response
}
