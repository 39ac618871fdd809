package history

import (
	"cmp"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
)

// historyBuilder builds a history. Times are in seconds, and the resource is "r#1" unless an event names one.
type historyBuilder struct {
	events []Event
	lastID uint64
}

func seconds(n int) time.Duration { return time.Duration(n) * time.Second }

func (s *historyBuilder) addEvent(process string, at int, e Event) *historyBuilder {
	e.At, e.Process, e.ID, e.Resource = seconds(at), process, s.lastID, cmp.Or(e.Resource, "r#1")
	s.events = append(s.events, e)
	return s
}

func (s *historyBuilder) addGrant(process string, from, until int, e Event) *historyBuilder {
	s.lastID++
	e.Kind = Granted
	return s.addEvent(process, from, e).addEvent(process, from, Event{Kind: ValidityReported, Until: seconds(until)})
}

func (s *historyBuilder) addLease(process string, epoch uint64, from, until int) *historyBuilder {
	return s.addGrant(process, from, until, Event{Epoch: epoch})
}

func (s *historyBuilder) addCall(process string, from, to int, invocation, response Event) *historyBuilder {
	s.lastID++
	invocation.Kind, response.Kind = Invoked, Returned
	return s.addEvent(process, from, invocation).addEvent(process, to, response)
}

// addLock adds a successful Acquire call and its lease.
func (s *historyBuilder) addLock(process string, epoch uint64, invocation, grantTime, until int) *historyBuilder {
	return s.addCall(process, invocation, grantTime, Event{Op: Acquire}, Event{Outcome: OK, Epoch: epoch}).addLease(process, epoch, grantTime, until)
}

func (s *historyBuilder) addRefusal(process, holder string, at int) *historyBuilder {
	return s.addCall(process, at, at+1, Event{Op: Acquire}, Event{Outcome: Refused, Holder: holder})
}

func (s *historyBuilder) addEpochCall(op Op, epoch uint64, at int, outcome Outcome) *historyBuilder {
	return s.addCall("a", at, at+1, Event{Op: op, Epoch: epoch, Checkpoint: Checkpoint{epoch, uint64(at)}}, Event{Outcome: outcome})
}

func (s *historyBuilder) addStoreCall(op Op, value uint64, at int, outcome Outcome) *historyBuilder {
	return s.addCall("a", at, at+1, Event{Op: op, Value: value}, Event{Outcome: outcome, Value: value})
}

func (s *historyBuilder) addCheckpointGrant(number uint64, rewound bool) *historyBuilder {
	return s.addGrant("b", 20, 25, Event{Epoch: 2, Checkpoint: Checkpoint{1, number}, Rewound: rewound})
}

func (s *historyBuilder) addRestore(backup, at int) *historyBuilder {
	return s.addEvent("", at, Event{Kind: Restored, Since: seconds(backup)})
}

func (s *historyBuilder) addRollback(copyTime, at int) *historyBuilder {
	return s.addEvent("", at, Event{Kind: RolledBack, Since: seconds(copyTime)})
}

// startWork begins a Work call in the group "r", which declares 2 partitions.
func (s *historyBuilder) startWork(process string, at int) *historyBuilder {
	s.lastID++
	return s.addEvent(process, at, Event{Kind: Invoked, Op: Work, Resource: "r", Partitions: 2})
}

// grantPartition grants a lease of 2 s in the process's latest Work call.
func (s *historyBuilder) grantPartition(process, resource string, partitionCount int, epoch uint64, at int) *historyBuilder {
	grant := Event{Resource: resource, Epoch: epoch, Partitions: partitionCount}
	for _, e := range s.events {
		if e.Op == Work && e.Process == process {
			grant.WorkID = e.ID
		}
	}
	return s.addGrant(process, at, at+2, grant)
}

func (s *historyBuilder) changeGroup(op Op, at int, outcome Outcome) *historyBuilder {
	return s.addCall("operator", at, at+1, Event{Op: op, Resource: "r", Partitions: 4}, Event{Outcome: outcome})
}

func (s *historyBuilder) addObservations(epochs ...uint64) *historyBuilder {
	for _, epoch := range epochs {
		s.addEvent("a", 6, Event{Kind: Observed, Epoch: epoch})
	}
	return s
}

func (s *historyBuilder) addRecoveryCheck(status ClusterStatus) *historyBuilder {
	status.Processes = []string{"a"}
	if status.GossipLeaders == nil {
		status.GossipLeaders = map[string]string{"e1": "e1", "e2": "e1"}
	}
	return s.addEvent("", 10, Event{Kind: RecoveryChecked, Since: seconds(5), Status: &status})
}

func TestCheckReportsOnlyTheViolatedRule(t *testing.T) {
	newHistory := func() *historyBuilder { return new(historyBuilder) }
	buildSaves := func(second Outcome) *historyBuilder {
		return newHistory().addEpochCall(Save, 1, 1, OK).addEpochCall(Save, 1, 5, second)
	}
	buildThreeLeases := func() *historyBuilder {
		return newHistory().addLease("a", 1, 0, 1).addLease("b", 4, 1, 2).addLease("c", 9, 2, 3)
	}
	buildMember := func() *historyBuilder { return newHistory().startWork("a", 0).grantPartition("a", "r#1", 2, 5, 1) }
	buildResized := func() *historyBuilder { return buildMember().changeGroup(Resize, 1, OK) }
	buildRecreated := func(deletion Outcome) *historyBuilder {
		return buildMember().changeGroup(Delete, 3, deletion).startWork("b", 5).grantPartition("b", "r#0", 2, 7, 6)
	}
	buildResizedAt := func(at int) *historyBuilder {
		return newHistory().changeGroup(Resize, at, Unknown).changeGroup(Delete, 3, OK).startWork("a", 5).grantPartition("a", "r#3", 4, 9, 8)
	}
	buildRemoved := func(removal Event) *historyBuilder {
		return buildSaves(OK).addLease("a", 1, 0, 8).addCall("operator", 7, 8, Event{Op: Remove}, removal)
	}
	buildReadded := func(removal Event) *historyBuilder { return buildRemoved(removal).addEpochCall(Add, 0, 9, OK) }
	removed := Event{Outcome: OK, Epoch: 2}
	buildEvicted := func(process string, until int) *historyBuilder {
		return newHistory().addLease("a", 1, 0, until).addCall("operator", 1, 2, Event{Op: Evict, Resource: "r", Holder: process, TTL: seconds(3)}, Event{Outcome: OK})
	}
	pinTo := func(process string) ClusterStatus {
		return ClusterStatus{Partitions: []string{"r#1"}, Pins: map[string]string{"r#1": process}}
	}
	conflict := Event{Kind: Conflicted, Since: seconds(1)}
	listed := ClusterStatus{Workers: map[string][]string{"r": {"a"}}}
	partition, lock := ClusterStatus{Partitions: []string{"r#1"}}, ClusterStatus{Locks: []string{"r#1"}}
	for name, c := range map[string]struct {
		*historyBuilder
		expectedRule Rule
	}{
		"adjacent leases":              {buildThreeLeases(), ""},
		"leases that overlap":          {newHistory().addLease("a", 1, 0, 5).addLease("b", 2, 4, 9), OneHolder},
		"an overlap within a process":  {newHistory().addLease("a", 1, 0, 5).addLease("a", 2, 4, 9), OneHolder},
		"a renewal that overlaps":      {newHistory().addLease("a", 1, 0, 5).addEvent("a", 3, Event{Kind: ValidityReported, Until: seconds(8)}).addLease("b", 2, 6, 9), OneHolder},
		"a lease released early":       {newHistory().addLease("a", 1, 0, 5).addEvent("a", 3, Event{Kind: Ended}).addLease("b", 2, 4, 9), ""},
		"a grant that was never valid": {newHistory().addLease("b", 2, 0, 9).addEvent("a", 3, Event{Kind: Granted, Epoch: 1}), ""},
		"claims that overlap":          {newHistory().addGrant("a", 0, 5, Event{Claim: "x"}).addGrant("b", 1, 5, Event{Claim: "y"}), ""},
		"an epoch that falls":          {buildThreeLeases().addLease("a", 5, 4, 5), RisingEpochs},
		"an epoch used twice":          {buildThreeLeases().addLease("c", 9, 4, 5), RisingEpochs},

		"a grant after an exit report":        {newHistory().addLease("a", 1, 0, 5).addEvent("a", 3, Event{Kind: ExitReported}).addLease("b", 2, 3, 9), ""},
		"a grant before an exit report":       {newHistory().addLease("a", 1, 0, 5).addLease("b", 2, 2, 9).addEvent("a", 3, Event{Kind: ExitReported}), OneHolder},
		"a grant after another's exit report": {newHistory().addLease("a", 1, 0, 5).addEvent("c", 3, Event{Kind: ExitReported}).addLease("b", 2, 3, 9), OneHolder},

		"a counter that rises":           {newHistory().addStoreCall(Write, 1, 0, OK).addStoreCall(Read, 1, 2, OK).addStoreCall(Write, 2, 4, OK).addStoreCall(Write, 2, 6, Refused), ""},
		"a lost update":                  {newHistory().addStoreCall(Write, 1, 0, OK).addStoreCall(Write, 1, 2, OK), NoLostWrite},
		"a read that misses a write":     {newHistory().addStoreCall(Write, 2, 0, OK).addStoreCall(Read, 1, 2, OK), NoLostWrite},
		"the last checkpoint":            {buildSaves(OK).addCheckpointGrant(5, false), ""},
		"a lost checkpoint":              {buildSaves(OK).addCheckpointGrant(1, false), Checkpoints},
		"an unknown save that committed": {buildSaves(Unknown).addCheckpointGrant(5, false), ""},
		"an unknown save that did not":   {buildSaves(Unknown).addCheckpointGrant(1, false), ""},
		"a checkpoint never saved":       {buildSaves(OK).addCheckpointGrant(7, false), Checkpoints},
		"no checkpoint at all":           {buildSaves(OK).addLease("b", 2, 20, 25), Checkpoints},
		"none after a delete":            {buildSaves(OK).addEvent("", 9, Event{Kind: Deleted, Resource: "r"}).addLease("b", 2, 20, 25), ""},
		"an old one after a delete":      {buildSaves(OK).addEvent("", 9, Event{Kind: Deleted, Resource: "r"}).addCheckpointGrant(1, false), Checkpoints},
		"a parent's checkpoint":          {buildSaves(OK).addGrant("b", 20, 25, Event{Resource: "r#5", Parent: "r#1", Epoch: 2, Checkpoint: Checkpoint{1, 5}}), ""},
		"another partition's checkpoint": {buildSaves(OK).addGrant("b", 20, 25, Event{Resource: "r#6", Parent: "r#2", Epoch: 2, Checkpoint: Checkpoint{1, 5}}), Checkpoints},
		"a flagged rewind":               {buildSaves(OK).addRestore(3, 10).addCheckpointGrant(1, true), ""},
		"a silent rewind":                {buildSaves(OK).addRestore(3, 10).addCheckpointGrant(1, false), Checkpoints},
		"a rewind with no restore":       {buildSaves(OK).addCheckpointGrant(1, true), Checkpoints},
		"a rewind past the backup":       {buildSaves(OK).addRestore(8, 10).addCheckpointGrant(1, true), Checkpoints},

		"a checkpoint lost by a rollback":   {buildSaves(OK).addRollback(3, 10).addCheckpointGrant(1, false), ""},
		"a checkpoint lost before the copy": {buildSaves(OK).addRollback(8, 10).addCheckpointGrant(1, false), Checkpoints},
		"an overlap after a rollback":       {newHistory().addLease("a", 1, 0, 5).addRollback(0, 2).addLease("b", 2, 4, 9), OneHolder},
		"a reset to a rolled-back lease":    {newHistory().addLease("a", 1, 0, 1).addLease("a", 4, 2, 3).addRollback(1, 4).addEvent("a", 5, Event{Kind: Observed, Epoch: 1, Reset: true}).addLease("a", 9, 5, 6).addObservations(9), ""},
		"a rollback with no reset":          {newHistory().addLease("a", 1, 0, 1).addLease("a", 4, 2, 3).addRollback(1, 4).addLease("a", 9, 5, 6).addObservations(1, 9), NoSilentGap},

		"a late write refused":           {newHistory().addEpochCall(Abort, 2, 0, OK).addEpochCall(Write, 1, 2, Refused), ""},
		"a late write after a read":      {newHistory().addEpochCall(Read, 2, 0, OK).addEpochCall(Write, 1, 2, OK), NoLateWrite},
		"a late write after an abort":    {newHistory().addEpochCall(Abort, 2, 0, OK).addEpochCall(Write, 1, 2, OK), NoLateWrite},
		"a write concurrent with a read": {newHistory().addEpochCall(Read, 2, 0, OK).addEpochCall(Write, 1, 0, OK), ""},
		"a key moved by a resize":        {buildResized().grantPartition("a", "r#3", 4, 6, 3), ""},
		"a key with two owners":          {buildResized().grantPartition("a", "r#3", 4, 6, 2), OneKeyOwner},
		"a key whose epoch falls":        {buildResized().grantPartition("a", "r#3", 4, 4, 3), OneKeyOwner},
		"partitions that share no key":   {buildResized().grantPartition("a", "r#2", 4, 4, 2), ""},

		"a group created again":                 {buildRecreated(OK), ""},
		"a worker in a later group":             {buildRecreated(OK).grantPartition("a", "r#1", 2, 8, 7), FinalDelete},
		"a worker after an unknown delete":      {buildRecreated(Unknown).grantPartition("a", "r#1", 2, 8, 7), ""},
		"a delete lost by a rollback":           {buildRecreated(OK).addRollback(2, 7).grantPartition("a", "r#1", 2, 8, 7), ""},
		"a worker listed after a delete":        {buildRecreated(OK).addRecoveryCheck(listed), FinalDelete},
		"a delete that was not requested":       {newHistory().addCall("a", 0, 1, Event{Op: Work, Resource: "r"}, Event{Outcome: Refused}), FinalDelete},
		"a resize of the deleted group":         {buildResizedAt(0), NoLateResize},
		"a resize of the later group":           {buildResizedAt(6), ""},
		"a grant before a conflict is detected": {newHistory().addLease("a", 1, 3, 5).addEvent("", 9, conflict), ""},
		"a grant in a conflict":                 {newHistory().addLease("a", 1, 5, 6).addEvent("", 9, conflict), NoConflictGrant},

		"a name added again":                   {buildReadded(removed).addLease("b", 3, 20, 25), ""},
		"a name with an earlier checkpoint":    {buildReadded(removed).addCheckpointGrant(5, false), FinalRemoval},
		"a name with a lower epoch":            {buildReadded(removed).addLease("b", 4, 10, 11).addLease("b", 3, 20, 25), RisingEpochs},
		"a grant of a removed name":            {buildRemoved(removed).addLease("b", 3, 20, 25), FinalRemoval},
		"a grant issued before a removal":      {buildRemoved(Event{Outcome: OK, Epoch: 3}).addCheckpointGrant(5, false), ""},
		"an unknown removal that committed":    {buildReadded(Event{Outcome: Unknown}).addLease("b", 3, 20, 25), ""},
		"an unknown removal that did not":      {buildReadded(Event{Outcome: Unknown}).addCheckpointGrant(5, false), ""},
		"a removal lost by a restore":          {buildRemoved(removed).addRestore(7, 10).addCheckpointGrant(5, true), ""},
		"a checkpoint lost after a re-add":     {buildReadded(removed).addEpochCall(Save, 3, 12, OK).addLease("b", 4, 20, 25), Checkpoints},
		"a checkpoint lost by a repeated add":  {buildSaves(OK).addEpochCall(Add, 0, 9, OK).addLease("b", 3, 20, 25), Checkpoints},
		"a name lost by a restore":             {buildSaves(OK).addRestore(0, 8).addEpochCall(Add, 0, 9, OK).addLease("b", 3, 20, 25), ""},
		"an eviction within one TTL":           {buildEvicted("a", 5), ""},
		"a lease renewed after an eviction":    {buildEvicted("a", 6), BoundedEviction},
		"an eviction of another worker":        {buildEvicted("b", 6), ""},
		"a grant before an eviction has ended": {buildEvicted("a", 5).addLease("b", 2, 3, 9), OneHolder},
		"a pin that is honored":                {newHistory().addLease("a", 1, 6, 12).addObservations(1).addRecoveryCheck(pinTo("a")), ""},
		"a pin that is ignored":                {newHistory().addLease("a", 1, 6, 12).addObservations(1).addRecoveryCheck(pinTo("b")), Recovery},

		"sequential lock holders":       {newHistory().addLock("a", 1, 0, 1, 5).addRefusal("b", "a", 2).addEpochCall(Verify, 1, 2, OK).addEpochCall(Release, 1, 5, OK).addEpochCall(Verify, 1, 7, Refused).addLock("b", 2, 4, 8, 9), ""},
		"refused when free":             {newHistory().addLock("a", 1, 0, 1, 2).addEpochCall(Release, 1, 2, OK).addRefusal("b", "a", 5), Linearizable},
		"refused in the wrong name":     {newHistory().addLock("a", 1, 0, 1, 9).addRefusal("b", "c", 2), Linearizable},
		"refused after a lost release":  {newHistory().addLock("a", 1, 0, 1, 2).addEpochCall(Release, 1, 2, Unknown).addRefusal("b", "a", 5), ""},
		"refused for an unseen grant":   {newHistory().addCall("a", 0, 1, Event{Op: Acquire}, Event{Outcome: Unknown}).addRefusal("b", "a", 5), ""},
		"a check passes after release":  {newHistory().addLock("a", 1, 0, 1, 2).addEpochCall(Release, 1, 2, OK).addEpochCall(Verify, 1, 5, OK), Linearizable},
		"a check fails while valid":     {newHistory().addLock("a", 1, 0, 1, 9).addEpochCall(Verify, 1, 3, Refused), Linearizable},
		"a check fails after a restore": {newHistory().addLock("a", 1, 0, 1, 9).addRestore(1, 2).addEpochCall(Verify, 1, 3, Refused), ""},
		"a check fails, then passes":    {newHistory().addLock("a", 1, 0, 1, 2).addEpochCall(Verify, 1, 3, Refused).addEpochCall(Verify, 1, 5, OK), Linearizable},

		"a complete watch":       {buildThreeLeases().addObservations(1, 0, 4, 7, 9), ""},
		"a silent gap":           {buildThreeLeases().addObservations(1, 0, 9), NoSilentGap},
		"a gap with a reset":     {buildThreeLeases().addObservations(1).addEvent("a", 6, Event{Kind: Observed, Epoch: 9, Reset: true}), ""},
		"a watch that goes back": {buildThreeLeases().addObservations(4, 1), NoSilentGap},

		"one owner":               {newHistory().addLease("a", 1, 6, 12).addObservations(1).addRecoveryCheck(partition), ""},
		"no owner":                {newHistory().addLease("a", 1, 6, 9).addObservations(1).addRecoveryCheck(partition), Recovery},
		"a dead owner":            {newHistory().addLease("z", 1, 6, 12).addObservations(1).addRecoveryCheck(partition), Recovery},
		"two claims":              {newHistory().addGrant("a", 0, 12, Event{Claim: "x"}).addGrant("a", 1, 12, Event{Claim: "y"}).addRecoveryCheck(partition), Recovery},
		"a stale watch":           {newHistory().addLease("a", 2, 6, 12).addObservations(1).addRecoveryCheck(partition), Recovery},
		"a lock in use":           {newHistory().addLease("a", 1, 6, 7).addObservations(1).addRecoveryCheck(lock), ""},
		"a lock that is stuck":    {newHistory().addLease("a", 1, 1, 2).addObservations(1).addRecoveryCheck(lock), Recovery},
		"every worker back":       {newHistory().addRecoveryCheck(ClusterStatus{Workers: map[string][]string{"r": {"a"}}}), ""},
		"a missing worker":        {newHistory().addRecoveryCheck(ClusterStatus{Workers: map[string][]string{"r": {}}}), Recovery},
		"a stopped worker listed": {newHistory().addRecoveryCheck(ClusterStatus{Workers: map[string][]string{"r": {"a", "z"}}}), Recovery},
		"an unready core":         {newHistory().addRecoveryCheck(ClusterStatus{Unready: map[string]string{"c1": "catching up"}}), Recovery},
		"two gossip leaders":      {newHistory().addRecoveryCheck(ClusterStatus{GossipLeaders: map[string]string{"e1": "e1", "e2": "e2"}}), Recovery},
		"a dead gossip leader":    {newHistory().addRecoveryCheck(ClusterStatus{GossipLeaders: map[string]string{"e1": "e3", "e2": "e3"}}), Recovery},
	} {
		t.Run(name, func(t *testing.T) {
			violations := Check(c.events)
			if (len(violations) == 0) != (c.expectedRule == "") || slices.ContainsFunc(violations, func(v Violation) bool { return v.Rule != c.expectedRule }) {
				t.Errorf("found %v, expected only %q", violations, c.expectedRule)
			}
			text, err := json.Marshal(c.events)
			var decoded []Event
			if err != nil || json.Unmarshal(text, &decoded) != nil || !reflect.DeepEqual(decoded, c.events) {
				t.Errorf("the events differ after a JSON round trip: %s (%v)", text, err)
			}
		})
	}
}

func TestCheckWithManyUnknownOutcomesFindsViolation(t *testing.T) {
	s := new(historyBuilder)
	const lockCount = 500
	for i := range lockCount {
		s.addCall("b", 3*i, 3*i+1, Event{Op: Acquire}, Event{Outcome: Unknown})
		s.addLock("a", uint64(i+1), 3*i, 3*i+1, 3*i+2).addEpochCall(Release, uint64(i+1), 3*i+2, Unknown)
	}
	violations := Check(s.addEpochCall(Verify, 7, 3*lockCount, OK).events)
	if len(violations) != 1 || violations[0].At != seconds(3*lockCount+1) || !strings.Contains(violations[0].Detail, "no valid linearization") {
		t.Errorf("found %v", violations)
	}
}

func TestTimelineIsBoundedAndEndsAtViolation(t *testing.T) {
	s := new(historyBuilder).addEvent("", 0, Event{Kind: Logged, Message: "kill c1"})
	for i := range 100 {
		s.addLease("a", uint64(i+1), i, i+1)
	}
	events := s.addLease("b", 1000, 99, 101).addLease("c", 1001, 200, 201).events
	text := FormatTimeline(events, Check(events)[0])
	if strings.Count(text, "\n") != maxTimelineLines+1 || !strings.Contains(text, "kill c1") || !strings.Contains(text, "b granted r#1 epoch 1000") || strings.Contains(text, "1001") {
		t.Errorf("the timeline is:\n%s", text)
	}
}
