package client

import (
	"context"
	"crypto/rand"

	pb "github.com/doyen/doyen/proto/doyen/v1"
)

// The methods in this file need the admin role. They work on fenced and tolerant groups, and return once
// the authority has accepted the change; a hand-off follows asynchronously.

// MovePartition hands the partition GROUP#N or GROUP#NAME off to worker. It returns ErrWorkerIneligible
// if that worker cannot take it, and ErrPinned if the partition is pinned to another.
func (c *Client) MovePartition(ctx context.Context, resource, worker string) error {
	_, err := callGateway(ctx, c, pb.GatewayClient.MovePartition, &pb.MovePartitionRequest{Resource: resource, Worker: worker, RequestId: rand.Text()})
	return err
}

// PinPartition is MovePartition, and keeps the partition on a worker of that name whenever one is eligible.
func (c *Client) PinPartition(ctx context.Context, resource, worker string) error {
	_, err := callGateway(ctx, c, pb.GatewayClient.MovePartition, &pb.MovePartitionRequest{Resource: resource, Worker: worker, Pin: true, RequestId: rand.Text()})
	return err
}

// UnpinPartition lets the planner place a partition again.
func (c *Client) UnpinPartition(ctx context.Context, resource string) error {
	_, err := callGateway(ctx, c, pb.GatewayClient.UnpinPartition, &pb.UnpinPartitionRequest{Resource: resource, RequestId: rand.Text()})
	return err
}

// EvictWorker stops renewing the sessions of the workers of one name, in group or in every group if that
// is "". All that those sessions hold, locks included, is reassigned within one TTL. A process that still runs
// rejoins with a new session, and gets no partition until its old handlers have returned.
func (c *Client) EvictWorker(ctx context.Context, group, worker string) (sessionCount int, err error) {
	response, err := callGateway(ctx, c, pb.GatewayClient.EvictWorker, &pb.EvictWorkerRequest{Group: group, Worker: worker, RequestId: rand.Text()})
	return int(response.GetSessions()), err
}

// SetWorkerWeight changes the weight of the running workers of one name. A process changes its own with SetWeight.
func (c *Client) SetWorkerWeight(ctx context.Context, group, worker string, weight float64) error {
	_, err := callGateway(ctx, c, pb.GatewayClient.SetWorkerWeight, &pb.SetWorkerWeightRequest{Group: group, Worker: worker, Weight: weight, RequestId: rand.Text()})
	return err
}
