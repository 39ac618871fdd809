package election

import (
	"testing"
	"time"
)

func TestStatePriorityOrder(t *testing.T) {
	up := func(id ID, age Age) Member { return Member{ID: id, Age: age, Status: Up} }
	alone := func(m Member, lineage ID) State { return State{Self: m, Lineage: lineage} }
	for name, c := range map[string]struct {
		winner, loser   State
		hasOlderLineage bool
	}{
		"the lower age":                   {alone(up("z", 1), "l"), alone(up("a", 2), "l"), false},
		"the lower id at equal ages":      {alone(up("a", 2), "l"), alone(up("z", 2), "l"), false},
		"the follower of an older leader": {State{Self: up("a", 9), Leader: up("b", 1), Lineage: "l"}, alone(up("c", 2), "l"), false},
		"the senior lineage":              {alone(up("a", 9), "l"), alone(up("b", 1), "b"), true},
		"a member over a joining edge":    {alone(up("a", 9), "l"), alone(newJoiningMember("b"), "b"), false},
		"the joining edge that was first": {alone(newJoiningMember("z"), "z"), alone(newJoiningMember("a"), "a"), true},
		"anyone over a leaver":            {alone(up("a", 9), "l"), alone(up("b", 1).WithStatus(Leaving), "l"), false},
		"anyone over a no-lead edge":      {alone(newJoiningMember("a"), "a"), alone(Member{ID: "b", Age: 1, Status: Up, NoLead: true}, "l"), false},
	} {
		if !c.winner.HasPriorityOver(c.loser, c.hasOlderLineage) || c.loser.HasPriorityOver(c.winner, !c.hasOlderLineage) {
			t.Errorf("%s does not win", name)
		}
	}
}

func TestExactlyOneLineageIsArbiter(t *testing.T) {
	a, b := State{Lineage: "a", Elapsed: time.Second}, State{Lineage: "b", Elapsed: time.Minute}
	if !a.IsArbiter(b) || b.IsArbiter(a) || a.HasOlderLineage(b) {
		t.Error("a should decide, and for b")
	}
}
