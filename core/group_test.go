package core

import (
	"fmt"
	"maps"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

const (
	testGroup      = "orders"
	testPartitions = 3
)

// acquireAllPartitions joins the group as its only worker and returns a grant for each partition.
func (client *testClient) acquireAllPartitions() (grants []*pb.Grant) {
	client.c.t.Helper()
	client.submitWithRetry(&pb.Command{Op: &pb.Command_Join{Join: &pb.Join{
		Group: testGroup, Request: client.lastCallID + 1, Spec: &pb.GroupSpec{Partitions: testPartitions}, Worker: &pb.WorkerSpec{Name: "w1"},
	}}})
	client.c.waitUntil(5*time.Second, func() error {
		client.submitPlan()
		client.notifications = nil
		client.submitWithRetry(&pb.Command{Op: &pb.Command_Attach{Attach: &pb.Attach{}}}) // replays the session's grants
		grants = nil
		for _, notice := range client.notifications {
			if grant := notice.GetGrant(); grant.GetPartitions() > 0 {
				grants = append(grants, grant)
			}
		}
		if len(grants) != testPartitions {
			return fmt.Errorf("the worker holds %v", grants)
		}
		return nil
	})
	return grants
}

// submitPlan simulates the planner, and assigns every partition to the first worker.
func (client *testClient) submitPlan() {
	groups := client.submitWithRetry(&pb.Command{Op: &pb.Command_ListGroups{ListGroups: &pb.ListGroupsRequest{}}}).GetGroups().GetGroups()
	_, _ = client.submitOnce(&pb.Command{Op: &pb.Command_Plan{Plan: &pb.Plan{ // a duplicate plan for a generation is rejected
		Group: testGroup, Generation: groups[0].GetGroup().GetGeneration(),
		Partitions: []uint32{0, 1, 2}, Targets: []int32{0, 0, 0}, Standbys: []int32{-1, -1, -1},
	}}})
}

// saveCheckpoints saves a checkpoint on each partition, and returns them by resource.
func (client *testClient) saveCheckpoints() map[string]string {
	checkpoints := map[string]string{}
	for _, grant := range client.acquireAllPartitions() {
		resource := grant.GetResource()
		checkpoints[resource] = "offset in " + resource
		client.submitWithRetry(&pb.Command{Op: &pb.Command_Save{Save: &pb.Save{Resource: resource, Epoch: grant.GetEpoch(), Sequence: 1, Checkpoint: []byte(checkpoints[resource])}}})
		client.epoch = max(client.epoch, grant.GetEpoch())
	}
	return checkpoints
}

func (client *testClient) expectCheckpoints(expected map[string]string, rewound bool) {
	client.c.t.Helper()
	actual := map[string]string{}
	for _, grant := range client.acquireAllPartitions() {
		actual[grant.GetResource()] = string(grant.GetCheckpoint())
		if grant.GetRewound() != rewound || grant.GetEpoch() <= client.epoch {
			client.c.t.Errorf("previous epoch %d, unexpected grant %v", client.epoch, grant)
		}
	}
	if !maps.Equal(actual, expected) {
		client.c.t.Errorf("checkpoints are %q, expected %q", actual, expected)
	}
}
