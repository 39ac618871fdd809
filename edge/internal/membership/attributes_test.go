package membership

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

func (e *edge) findMember(name string) Member {
	members := e.getView().Members
	if i := slices.IndexFunc(members, func(m Member) bool { return m.Name == name }); i >= 0 {
		return members[i]
	}
	return Member{}
}

func (c *cluster) waitForTags(name string, expected map[string]string, observers ...*edge) {
	c.t.Helper()
	c.waitUntil(5*time.Second, fmt.Sprint("tags ", expected), func() bool {
		return !slices.ContainsFunc(observers, func(e *edge) bool { return !maps.Equal(e.findMember(name).Attributes.Tags(), expected) })
	})
}

func expectError(t testing.TB, err error, code pb.Code, text string) {
	t.Helper()
	if errs.GetCode(err) != code || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v (%v), expected %v with %q", err, errs.GetCode(err), code, text)
	}
}

func TestTagChangesReachEveryEdgeAndSurviveSuccession(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(4, func(cfg *Config) { cfg.Tags = map[string]string{"a": "1", "b": "x=y"} })
		for _, caller := range []struct{ via, target *edge }{{e[2], e[2]}, {e[3], e[0]}, {e[0], e[1]}} {
			name := caller.target.cfg.Name
			_, err := caller.via.SetMemberTags(c.t.Context(), &pb.SetMemberTagsRequest{Member: name, Set: map[string]string{"c": ""}, Remove: []string{"a"}})
			requireNoError(t, err)
			expected := map[string]string{"b": "x=y", "c": ""}
			if got := caller.via.findMember(name).Attributes.Tags(); !maps.Equal(got, expected) {
				t.Errorf("the caller lists the tags %v for %s, expected %v", got, name, expected)
			}
			c.waitForTags(name, expected, e...)
		}
		c.expectEvents(e[3], Updated, "e3", "e1", "e2")

		e[0].kill()
		_, err := e[3].SetTags(nil, []string{"b"}) // There is no leader to report it to.
		requireNoError(t, err)
		c.waitForConvergence(10*time.Second, e[1:]...)
		c.waitForTags("e4", map[string]string{"a": "1"}, e[1:]...)
		c.waitForTags("e3", map[string]string{"b": "x=y", "c": ""}, e[1:]...)
	})
}

func TestTagsChangedOnBothSidesOfSplitMerge(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(4)
		c.net.Partition(listIPs(e[:2]...), listIPs(e[2:]...))
		c.waitForConvergence(10*time.Second, e[2:]...)
		for _, changed := range e {
			_, err := changed.SetTags(map[string]string{"name": changed.cfg.Name}, nil)
			requireNoError(t, err)
		}
		c.net.Heal()
		c.waitForConvergence(time.Minute, e...)
		for _, changed := range e {
			c.waitForTags(changed.cfg.Name, map[string]string{"name": changed.cfg.Name}, e...)
		}
	})
}

func TestInvalidTagChangeIsRefusedAndChangesNothing(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		initial := map[string]string{}
		for i := range limits.MaxTags {
			initial[fmt.Sprint("k", i)] = ""
		}
		e := c.formCluster(3, func(cfg *Config) { cfg.Name, cfg.Tags = strings.Replace(cfg.Name, "e3", "e2", 1), initial })
		long := strings.Repeat("x", limits.NameBytes)
		for _, refusal := range []struct {
			request *pb.SetMemberTagsRequest
			code    pb.Code
			text    string
		}{
			{&pb.SetMemberTagsRequest{Member: "e1", Set: map[string]string{"extra": ""}}, pb.Code_LIMIT, "limit of 32"},
			{&pb.SetMemberTagsRequest{Member: "e1", Set: map[string]string{"k0": long, "k1": long, "k2": long, "k3": long}}, pb.Code_LIMIT, "limit of 1024"},
			{&pb.SetMemberTagsRequest{Set: map[string]string{"k0": long + "x"}}, pb.Code_LIMIT, "limit of 256"},
			{&pb.SetMemberTagsRequest{Remove: []string{long}}, pb.Code_LIMIT, "limit of 64"},
			{&pb.SetMemberTagsRequest{Set: map[string]string{"k0": "a\nb=c"}}, pb.Code_INVALID, "control character"},
			{&pb.SetMemberTagsRequest{Set: map[string]string{"a=b": ""}, Remove: []string{"k0"}}, pb.Code_INVALID, "malformed"},
			{&pb.SetMemberTagsRequest{Set: map[string]string{"k0": ""}, Remove: []string{"k0"}}, pb.Code_INVALID, "both set and removed"},
			{&pb.SetMemberTagsRequest{Member: "e2"}, pb.Code_INVALID, "give an id"},
			{&pb.SetMemberTagsRequest{Member: "e9"}, pb.Code_NOT_FOUND, "e9"},
		} {
			_, err := e[1].SetMemberTags(c.t.Context(), refusal.request)
			expectError(t, err, refusal.code, refusal.text)
		}
		for _, unchanged := range e {
			if attributes := unchanged.getView().Self.Attributes; attributes.Version != 1 || !maps.Equal(attributes.Tags(), initial) {
				t.Errorf("%s has the attributes %+v", unchanged.cfg.Name, attributes)
			}
		}
	})
}

func TestForgetRemovesOnlyFailedMemberWhichMayRejoin(t *testing.T) {
	runSimulation(t, func(c *cluster) {
		e := c.formCluster(4)
		expectError(t, e[2].ForgetMember(c.t.Context(), "e4"), pb.Code_CONFLICT, "status up")
		expectError(t, e[2].ForgetMember(c.t.Context(), "e9"), pb.Code_NOT_FOUND, "e9")

		c.net.Partition(listIPs(e[0]), listIPs(e[2])) // The call travels through e2.
		c.net.Isolate(e[3].ip)
		c.waitUntil(10*time.Second, "failure", func() bool { return e[2].formatMembers() == "e1*:up e2:up e3:up e4:failed" })
		requireNoError(t, e[2].ForgetMember(c.t.Context(), "e4"))
		c.expectMembers(e[2], "e1*:up e2:up e3:up")
		c.waitForConvergence(5*time.Second, e[:3]...)
		c.expectEvents(e[1], Forgotten, "e4")

		c.net.Heal()
		c.waitForConvergence(time.Minute, e...)
		if age := e[0].findMember("e4").Age; age != 4 {
			t.Errorf("e4 rejoined with age %d, expected 4", age)
		}
	})
}
