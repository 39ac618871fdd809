package election

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func newJoiningMember(name string) Member {
	return Member{ID: ID(name), Name: name, Gossip: name, Status: Joining}
}

func buildRoster(names ...string) Roster {
	r := NewRoster(newJoiningMember(names[0]))
	for _, name := range names[1:] {
		r = r.AdmitMembers(ID(name), newJoiningMember(name))
	}
	return r
}

func matchNames(names ...string) func(Member) bool {
	return func(m Member) bool { return slices.Contains(names, m.Name) }
}

func formatRoster(r Roster) string {
	var words []string
	for _, m := range r.Members() {
		words = append(words, fmt.Sprintf("%s:%d:%s", m.ID, m.Age, m.Status))
	}
	return strings.Join(words, " ")
}

func expectRoster(t *testing.T, r Roster, expected string) {
	t.Helper()
	if got := formatRoster(r); got != expected {
		t.Errorf("got %q, expected %q", got, expected)
	}
}

func TestRosterPreservesAgeOnRejoinAndNeverReusesIt(t *testing.T) {
	r := buildRoster("a", "b", "c")
	b, _ := r.Find("b")
	r = r.MarkUnreachable(matchNames("b")).Remove("c")
	expectRoster(t, r, "a:1:up b:2:failed")
	expectRoster(t, r.AdmitMembers("a", b).AdmitMembers("d", newJoiningMember("d")), "a:1:up b:2:up d:4:up")
	expectRoster(t, r.Remove("b").AdmitMembers("a", b), "a:1:up b:2:up")
	expectRoster(t, r.AdmitMembers("another lineage", b), "a:1:up b:4:up")
}

func TestRosterLeavingStatusIsIrreversible(t *testing.T) {
	r := buildRoster("a", "b")
	b, _ := r.Find("b")
	r = r.AdmitMembers("a", b.WithStatus(Leaving))
	expectRoster(t, r.AdmitMembers("a", b), "a:1:up b:2:leaving")
	expectRoster(t, r.MarkUnreachable(matchNames("b")).AdmitMembers("a", b), "a:1:up b:2:left")
}

func TestFindLeaderReturnsOldestEligibleMember(t *testing.T) {
	shy := newJoiningMember("b")
	shy.NoLead = true
	r := buildRoster("a").AdmitMembers("", shy, newJoiningMember("c"), newJoiningMember("d"))
	d, _ := r.Find("d")
	if leader, _ := r.MarkUnreachable(matchNames("a")).FindLeader(); leader.ID != "c" {
		t.Errorf("the leader is %q", leader.ID)
	}
	expectRoster(t, r.PromoteSuccessor(d), "a:1:failed b:2:up c:3:failed d:4:up")
}

func TestMergeAppendsOtherLineageInOrder(t *testing.T) {
	younger := buildRoster("z", "y", "gone", "x").MarkUnreachable(matchNames("gone"))
	expectRoster(t, buildRoster("a", "b").Merge(younger).Merge(younger), "a:1:up b:2:up z:3:up y:4:up x:5:up")
}

func TestMergeDoesNotRestoreRemovedMembers(t *testing.T) {
	r := buildRoster("a", "b", "c")
	outdated, current := r.MarkUnreachable(matchNames("a", "c")), r.Remove("a").MarkUnreachable(matchNames("b"))
	expectRoster(t, outdated.Merge(current), "b:2:up c:3:up")
	expectRoster(t, current.Merge(outdated), "b:2:up c:3:up")
}

func TestListReplacedIDsExcludesLiveMembers(t *testing.T) {
	again := newJoiningMember("b")
	again.ID = "b again"
	r := buildRoster("a", "b", "c").AdmitMembers("", again)
	if got := r.ListReplacedIDs(); got != nil {
		t.Errorf("while both are up: %q", got)
	}
	if got := r.MarkUnreachable(func(m Member) bool { return m.ID == "b" || m.ID == "c" }).ListReplacedIDs(); !slices.Equal(got, []ID{"b"}) {
		t.Errorf("got %q", got)
	}
}

// applyRandomEvents applies random membership changes, as one side of a network partition would.
func applyRandomEvents(random *rand.Rand, r Roster, side int) Roster {
	for step := range random.IntN(12) {
		m := r.Members()[random.IntN(len(r.Members()))]
		switch random.IntN(5) {
		case 0:
			r = r.AdmitMembers("", newJoiningMember(fmt.Sprint("new", side, "-", step)))
		case 1:
			r = r.AdmitMembers(r.Lineage(), m.WithStatus(Leaving))
		case 2:
			r = r.AdmitMembers(r.Lineage(), m)
		case 3:
			r = r.MarkUnreachable(matchNames(m.Name))
		case 4:
			if len(r.Members()) > 1 {
				r = r.Remove(m.ID)
			}
		}
	}
	return r
}

func TestMergeIsIdempotentAndOrderIndependent(t *testing.T) {
	base := buildRoster("a", "b", "c", "d", "e")
	for seed := range uint64(3000) {
		random := rand.New(rand.NewPCG(seed, 0))
		own := applyRandomEvents(random, base, 0)
		divergedRosters := []Roster{applyRandomEvents(random, base, 1), applyRandomEvents(random, base, 2), applyRandomEvents(random, base, 3)}
		expected := own.Merge(divergedRosters[0]).Merge(divergedRosters[1]).Merge(divergedRosters[2])

		divergedRosters = append(divergedRosters, divergedRosters[random.IntN(3)], divergedRosters[random.IntN(3)])
		random.Shuffle(len(divergedRosters), func(i, j int) { divergedRosters[i], divergedRosters[j] = divergedRosters[j], divergedRosters[i] })
		got := own
		for _, side := range divergedRosters {
			got = got.Merge(side)
		}
		if formatRoster(got) != formatRoster(expected) || got.Version() != expected.Version() {
			t.Fatalf("seed %d: got %s, expected %s", seed, formatRoster(got), formatRoster(expected))
		}
		for _, side := range divergedRosters {
			for _, m := range side.Members() {
				if merged, _ := got.Find(m.ID); m.Status.IsLive() && (merged.Age != m.Age || merged.Status == Failed) {
					t.Fatalf("seed %d: %+v became %+v", seed, m, merged)
				}
			}
		}
	}
}

func TestApplyDiffReproducesRoster(t *testing.T) {
	base := buildRoster("a", "b", "c", "d", "e")
	for seed := range uint64(3000) {
		random := rand.New(rand.NewPCG(seed, 1))
		from, to := applyRandomEvents(random, base, 0), applyRandomEvents(random, base, 1)
		if seed%4 == 0 {
			to = buildRoster("z").Merge(to)
		}
		change := to.DiffFrom(from)
		got := from.Apply(change).Apply(change)
		if !slices.Equal(got.Members(), to.Members()) || got.Version() != to.Version() || !slices.IsSortedFunc(got.Members(), compareByAge) {
			t.Fatalf("seed %d: got %s, expected %s", seed, formatRoster(got), formatRoster(to))
		}
		if formatRoster(from) != formatRoster(to) && from.Version() == to.Version() {
			t.Fatalf("seed %d: %s and %s share a digest", seed, formatRoster(from), formatRoster(to))
		}

		statuses := make(map[ID]Status)
		for _, m := range from.Members() {
			statuses[m.ID] = m.Status
		}
		for _, step := range to.ListTransitions(from) {
			if statuses[step.Member.ID] != step.From {
				t.Fatalf("seed %d: %+v starts from the wrong status", seed, step)
			}
			statuses[step.Member.ID] = step.Member.Status
		}
		for _, m := range slices.Concat(from.Members(), to.Members()) {
			if now, _ := to.Find(m.ID); statuses[m.ID] != now.Status {
				t.Fatalf("seed %d: the transitions leave %s %v, not %v", seed, m.ID, statuses[m.ID], now.Status)
			}
		}
	}
}
