package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/doyen/doyen/edge"
)

func TestMembersTagsListsAndForgets(t *testing.T) {
	r := &harness{t: t}
	first := r.startEdge(edge.Config{Name: "e1"})
	second := r.startEdge(edge.Config{Name: "e2", Join: []string{first.GossipAddr()}, Roles: []string{"web"}, Tags: map[string]string{"a": "1"}})
	r.flags = []string{"--gateway", first.Addr(), "--timeout", testTimeout.String()}
	r.waitUntil("e2 is listed", func() bool { return len(r.getList("members", "--role", "web")) == 1 })
	if row := r.getList("members")[0]; fmt.Sprint(row["roles"], row["tags"]) != "[] map[]" {
		t.Errorf("e1 is listed as %v, expected empty roles and tags", row)
	}

	watch := r.startCommand("watch", "--recent", "--json")
	if row := r.getObject("members", "tag", "e2", "b=x,y", "--remove", "a"); fmt.Sprint(row["tags"]) != "map[b:x,y]" {
		t.Errorf("e2 is %v, expected only the tag b", row)
	}
	r.waitForText(&watch.stdout, `"event":"updated","member":"e2","roles":["web"],"tags":{"b":"x,y"}`)
	r.expectOutput([]string{"members"}, "ROLES", "web", "b=x,y")

	r.expectError(2, "no change is given", "members", "tag", "e2")
	r.expectError(2, "limit of 256", "members", "tag", "e2", "b="+strings.Repeat("v", 257))
	r.expectError(2, `does not have the role "web"`, "lead", "--role", "web", "--", "true")
	r.expectError(2, "malformed", "lead", "--role", "", "--", "true")
	r.expectError(1, "status up", "members", "forget", "e1")

	if err := second.Close(); err != nil {
		t.Fatal(err)
	}
	r.waitUntil("e2 is forgotten", func() bool { return r.runCommand("members", "forget", "e2").code == 0 })
	r.waitUntil("only e1 is listed", func() bool { return len(r.getList("members")) == 1 })
}
