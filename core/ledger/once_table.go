package ledger

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/btree"
)

const (
	// A key is kept while it is among its job's latest onceKeysPerLock keys, or is younger than
	// onceKeyRetention.
	onceKeysPerLock  = 1000
	onceKeyRetention = 30 * 24 * time.Hour
	// maxRetentionStep limits how much one wrong entry time can age the keys.
	maxRetentionStep = 24 * time.Hour
	// onceKeysPerCommand limits the keys removed per command, which bounds the delay of queued renewals.
	onceKeysPerCommand = 10_000
)

// onceKey is a key recorded for the job called name. It is immutable.
type onceKey struct {
	name, key      string
	identity       string
	time           int64         // recording time; 0 under format 1
	retentionClock time.Duration // onceTable.retentionClock at the recording time
}

func compareOnceKeys(a, b *onceKey) int {
	return cmp.Or(strings.Compare(a.name, b.name), strings.Compare(a.key, b.key))
}

// onceTable holds the recorded keys. Each is in either latest or superseded.
type onceTable struct {
	latest         *btree.Map[string, []*onceKey] // by job, in recording order
	superseded     *btree.BTreeG[*onceKey]        // oldest first
	retentionClock time.Duration
	retentionTime  int64 // the entry time at which retentionClock last advanced

	// Derived from latest and superseded.
	index           *btree.BTreeG[*onceKey] // by job and key
	countByIdentity map[string]int          // excludes format 1 keys, which have no identity
}

func newOnceTable() *onceTable {
	options := btree.Options{NoLocks: true}
	return &onceTable{
		latest: new(btree.Map[string, []*onceKey]),
		superseded: btree.NewBTreeGOptions(func(a, b *onceKey) bool {
			return cmp.Or(cmp.Compare(a.retentionClock, b.retentionClock), compareOnceKeys(a, b)) < 0
		}, options),
		index:           btree.NewBTreeGOptions(func(a, b *onceKey) bool { return compareOnceKeys(a, b) < 0 }, options),
		countByIdentity: map[string]int{},
	}
}

func (t *onceTable) contains(name, key string) bool {
	_, found := t.index.Get(&onceKey{name: name, key: key})
	return found
}

// addLatest adds k as its job's newest key, and returns the key that k supersedes, or nil.
func (t *onceTable) addLatest(k *onceKey) (superseded *onceKey) {
	t.addToIndex(k)
	keys, _ := t.latest.Get(k.name)
	if len(keys) >= onceKeysPerLock {
		superseded = keys[0]
		t.superseded.Set(superseded)
	}
	t.latest.Set(k.name, appendBounded(keys, k, onceKeysPerLock))
	return superseded
}

func (t *onceTable) addToIndex(k *onceKey) {
	t.index.Set(k)
	if k.time != 0 {
		t.countByIdentity[k.identity]++
	}
}

// removeKeys removes keys, which must all belong to one job.
func (t *onceTable) removeKeys(keys ...*onceKey) {
	inLatest := map[*onceKey]bool{}
	for _, k := range keys {
		t.index.Delete(k)
		if _, found := t.superseded.Delete(k); !found {
			inLatest[k] = true
		}
		if k.time != 0 {
			t.countByIdentity[k.identity]--
		}
		if t.countByIdentity[k.identity] == 0 {
			delete(t.countByIdentity, k.identity)
		}
	}
	if len(inLatest) == 0 {
		return
	}
	name := keys[0].name
	shared, _ := t.latest.Get(name) // a snapshot may be reading this slice
	if kept := slices.DeleteFunc(slices.Clone(shared), func(k *onceKey) bool { return inLatest[k] }); len(kept) > 0 {
		t.latest.Set(name, kept)
	} else {
		t.latest.Delete(name)
	}
}

// removeExpired advances retentionClock by the time elapsed until now, and removes superseded keys older
// than onceKeyRetention.
func (t *onceTable) removeExpired(now int64) {
	t.retentionClock += min(max(0, time.Duration(now-t.retentionTime)), maxRetentionStep)
	t.retentionTime = now
	for range onceKeysPerCommand {
		oldest, found := t.superseded.Min()
		// Adding maxRetentionStep covers one wrong entry time, and format 1 keys, whose retentionClock is 0.
		if !found || t.retentionClock-oldest.retentionClock <= onceKeyRetention+maxRetentionStep {
			return
		}
		t.removeKeys(oldest)
	}
}

// findKeys returns up to limit keys of the named job. If key is not nil, only that key matches.
func (t *onceTable) findKeys(name string, key *string, limit int) (keys []*onceKey) {
	first := &onceKey{name: name}
	if key != nil {
		first.key = *key
	}
	t.index.Ascend(first, func(k *onceKey) bool {
		matches := k.name == name && (key == nil || k.key == *key)
		if matches {
			keys = append(keys, k)
		}
		return matches && len(keys) < limit
	})
	return keys
}
