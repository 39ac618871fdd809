package api

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

var bothModes = []pb.Mode{pb.Mode_FENCED, pb.Mode_TOLERANT}

func (c *apiClient) createNamedGroup(group string, mode pb.Mode, names ...string) {
	c.t.Helper()
	requireNoError(c.t, c.post("/v1/groups/set", &pb.SetGroupRequest{Group: group, Mode: mode, Spec: &pb.GroupSpec{Named: true}}, new(pb.Group)))
	c.expectChanges("/v1/partitions/add", &pb.AddPartitionsRequest{Group: group, Mode: mode, Names: names}, len(names), 0)
}

func (c *apiClient) expectChanges(path string, request proto.Message, addedCount, removedCount int) {
	c.t.Helper()
	changes := new(pb.ChangePartitionsResponse)
	requireNoError(c.t, c.post(path, request, changes))
	if int(changes.Added) != addedCount || int(changes.Removed) != removedCount {
		c.t.Fatalf("%s returned %v; expected %d added and %d removed", path, changes, addedCount, removedCount)
	}
}

func TestPartitionRoutesChangeNamesAndWatchFollows(t *testing.T) {
	t.Parallel()
	api := startCluster(t, 1).connectPlaintext(0)
	for _, mode := range bothModes {
		group := "tenants-" + mode.String()
		api.createNamedGroup(group, mode, "a", "b", "c", "d")
		api.expectChanges("/v1/partitions/remove", &pb.RemovePartitionsRequest{Group: group, Names: []string{"b\r", "", "b", "absent"}}, 0, 1)
		readMessage, namesByIndex := api.openWatch("/v1/groups/watch?group="+group), map[uint32]string{}
		waitForNames := func(expected ...string) {
			t.Helper()
			waitUntil(t, fmt.Sprint("the names ", expected), func() bool {
				message := new(pb.WatchOwnersResponse)
				readMessage(message)
				if message.Reset_ {
					clear(namesByIndex)
				}
				for _, row := range message.Owners {
					namesByIndex[row.Partition] = row.Name
				}
				maps.DeleteFunc(namesByIndex, func(_ uint32, name string) bool { return name == "" })
				return message.Named == (len(expected) > 0) && message.Partitions == 0 && slices.Equal(slices.Sorted(maps.Values(namesByIndex)), expected)
			})
		}
		waitForNames("a", "c", "d")
		expectCode(t, api.post("/v1/partitions/sync", &pb.SyncPartitionsRequest{Group: group, Names: []string{" "}}, new(pb.Done)), pb.Code_INVALID)
		expectCode(t, api.post("/v1/partitions/add", &pb.AddPartitionsRequest{Group: group, Names: []string{"valid", "a#b"}}, new(pb.Done)), pb.Code_INVALID)
		expectCode(t, api.post("/v1/partitions/add", &pb.AddPartitionsRequest{Group: group, Names: []string{"x"}, GroupUid: 1}, new(pb.Done)), pb.Code_CONFLICT)
		api.expectChanges("/v1/partitions/sync", &pb.SyncPartitionsRequest{Group: group, Names: []string{"42"}, Before: "d"}, 1, 2)
		waitForNames("42", "d")
		requireNoError(t, api.post("/v1/groups/delete", &pb.DeleteGroupRequest{Group: group}, new(pb.Group)))
		waitForNames()
	}
}

func TestAddPartitionsDelayedRetryRestoresNoName(t *testing.T) {
	t.Parallel()
	api := startCluster(t, 1).connectPlaintext(0)
	api.createNamedGroup("tenants", pb.Mode_FENCED)
	request := &pb.AddPartitionsRequest{Group: "tenants", RequestId: "1"}
	for i := range limits.MaxListLength { // more than one command
		request.Names = append(request.Names, fmt.Sprint(i))
	}
	api.expectChanges("/v1/partitions/add", request, len(request.Names), 0)
	api.expectChanges("/v1/partitions/sync", &pb.SyncPartitionsRequest{Group: "tenants", AllowEmpty: true}, 0, len(request.Names))
	requireNoError(t, api.post("/v1/partitions/add", request, new(pb.ChangePartitionsResponse)))
	if group, err := api.GetGroup(t.Context(), &pb.GetGroupRequest{Group: "tenants"}); err != nil || group.NameCount != 0 {
		t.Errorf("got %v, %v; expected no names", group, err)
	}
}

func TestNamedPartitionAccessIsLimitedToPrefixes(t *testing.T) {
	t.Parallel()
	c := startTLSCluster(t)
	admin, billing := c.connectAs("admin", 0), c.connectAs("billing", 0)
	for group, expected := range map[string]pb.Code{"billing/tenants": pb.Code_CODE_UNSPECIFIED, "hidden/tenants": pb.Code_DENIED} {
		admin.createNamedGroup(group, pb.Mode_FENCED)
		_, err := billing.AddPartitions(t.Context(), &pb.AddPartitionsRequest{Group: group, Names: []string{"billing/a"}})
		expectCode(t, err, expected)
		_, err = billing.Explain(t.Context(), &pb.ExplainRequest{Resource: group + "#billing/a", Mode: pb.Mode_FENCED})
		expectCode(t, err, expected)
	}
}
