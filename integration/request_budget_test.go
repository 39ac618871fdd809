package integration

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

const pollerLeaseCount = 2000

// acquirePollerLeases starts a polling worker, and returns a request that lists its pollerLeaseCount leases.
func acquirePollerLeases(c *sim.Cluster) *pb.SyncGroupRequest {
	request := &pb.SyncGroupRequest{
		Group: "orders", Spec: &pb.GroupSpec{Partitions: pollerLeaseCount}, Worker: &pb.WorkerSpec{Name: "w"},
		Ttl: durationpb.New(30 * time.Second), Wait: durationpb.New(100 * time.Millisecond),
	}
	c.WaitUntil("every lease", 20*time.Second, func() bool {
		response, err := c.NewGatewayClient(0).SyncGroup(c.T.Context(), request)
		c.RequireNoError(err)
		request.Cursor, request.Held = response.Cursor, nil
		for _, a := range response.Assignment {
			request.Held = append(request.Held, &pb.Held{Partition: a.Partition, Epoch: a.Epoch})
		}
		return len(request.Held) == pollerLeaseCount
	})
	return request
}

func TestHTTPPollRenewsWhileSlowBodiesFromItsHostFillBudget(t *testing.T) {
	runWithEdgeMetrics(t, nil, func(c *sim.Cluster, getMetric func(string, string) float64) {
		request, host, addr := acquirePollerLeases(c), c.Net.Host(sim.ClientIP(0)), c.Edges[0].HTTPAddr()
		var conns []net.Conn
		for range 450 {
			conn, err := host.Dial(c.T.Context(), addr)
			c.RequireNoError(err)
			defer conn.Close()
			conns = append(conns, conn)
		}
		for _, conn := range conns {
			fmt.Fprint(conn, "POST /v1/groups/sync HTTP/1.1\r\nHost: localhost\r\nContent-Length: 34000\r\n\r\n{")
		}
		c.WaitUntil("a full budget", time.Second, func() bool { return getMetric("doyen_budget_used_bytes", "http_bodies") > 50<<20 })
		time.Sleep(100 * time.Millisecond)

		httpClient := &http.Client{Transport: &http.Transport{
			DisableKeepAlives: true, DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) { return host.Dial(ctx, addr) },
		}}
		sendPoll := func(isChunked bool) (statusCode int, body []byte) {
			body, err := protojson.Marshal(request)
			c.RequireNoError(err)
			post, err := http.NewRequestWithContext(c.T.Context(), http.MethodPost, "http://"+addr+"/v1/groups/sync", bytes.NewReader(body))
			c.RequireNoError(err)
			if isChunked {
				post.ContentLength = -1
			}
			response, err := httpClient.Do(post)
			c.RequireNoError(err)
			defer response.Body.Close()
			body, err = io.ReadAll(response.Body)
			c.RequireNoError(err)
			return response.StatusCode, body
		}
		for _, isChunked := range []bool{false, true} {
			statusCode, body := sendPoll(isChunked)
			if response := new(pb.SyncGroupResponse); protojson.Unmarshal(body, response) != nil || len(response.Assignment) != pollerLeaseCount {
				c.T.Errorf("chunked %v: got status %d and %.200s, expected every lease", isChunked, statusCode, body)
			}
		}
		for _, held := range request.Held[:100] {
			held.Checkpoint = make([]byte, 4096)
		}
		if statusCode, body := sendPoll(false); statusCode != http.StatusTooManyRequests || !bytes.Contains(body, []byte("http_bodies")) {
			c.T.Errorf("a poll with many checkpoints got status %d and %.200s, expected a refusal by http_bodies", statusCode, body)
		}
		time.Sleep(5 * time.Second)
		if usedBytes := getMetric("doyen_budget_used_bytes", "http_bodies") + getMetric("doyen_budget_used_bytes", "http_polls"); usedBytes != 0 {
			c.T.Errorf("%v bytes remain in use", usedBytes)
		}
	})
}

func TestLargeGRPCRequestsAreRefusedAndRenewalsAreServed(t *testing.T) {
	runWithEdgeMetrics(t, nil, func(c *sim.Cluster, getMetric func(string, string) float64) {
		poll, conn := acquirePollerLeases(c), dialSmallWindow(c, 0)
		defer conn.Close()
		gateway := pb.NewGatewayClient(conn)
		ctx, cancel := context.WithCancel(c.T.Context())
		defer cancel()
		for _, paddingBytes := range []int{1 << 20, 64 << 10} { // shorter requests fill what longer ones leave
			request := &pb.WatchRequest{Lock: "a"}
			request.ProtoReflect().SetUnknown(protowire.AppendBytes(protowire.AppendTag(nil, 1000, protowire.BytesType), make([]byte, paddingBytes)))
			var err error
			for i := 0; i < 64 && err == nil; i++ {
				stream, openErr := gateway.Watch(ctx, request)
				c.RequireNoError(openErr)
				_, err = stream.Recv()
			}
			if errs.GetCode(errs.FromRPC(err)) != pb.Code_OVERLOADED || !strings.Contains(err.Error(), "grpc_requests") {
				c.T.Fatalf("got %v, expected a refusal by grpc_requests", err)
			}
		}
		_, err := gateway.OpenSession(ctx, &pb.OpenSessionRequest{Name: "small"})
		c.RequireNoError(err)
		if response, err := gateway.SyncGroup(ctx, poll); len(response.GetAssignment()) != pollerLeaseCount {
			c.T.Errorf("the poll got %d leases and error %v", len(response.GetAssignment()), err)
		}
		cancel()
		c.WaitUntil("empty budgets", time.Second, func() bool {
			return getMetric("doyen_budget_used_bytes", "grpc_requests")+getMetric("doyen_budget_used_bytes", "grpc_polls") == 0
		})
	})
}

func TestStalledCommandStreamIsDroppedAndReleasesReplies(t *testing.T) {
	runWithEdgeMetrics(t, nil, func(c *sim.Cluster, getMetric func(string, string) float64) {
		conn := dialSmallWindow(c, 0)
		defer conn.Close()
		stream, err := pb.NewGatewayClient(conn).Connect(c.T.Context())
		c.RequireNoError(err)
		for range 20 {
			frame := new(pb.Commands)
			for i := range uint64(500) {
				frame.Commands = append(frame.Commands, &pb.Command{Call: i + 1, Op: &pb.Command_Check{Check: new(pb.CheckRequest)}})
			}
			c.RequireNoError(stream.Send(frame))
			time.Sleep(10 * time.Millisecond)
		}
		if getMetric("doyen_budget_used_bytes", "fenced_replies") == 0 {
			c.T.Fatal("no reply is waiting for the client")
		}
		time.Sleep(15 * time.Second)
		if usedBytes := getMetric("doyen_budget_used_bytes", "fenced_replies"); usedBytes != 0 {
			c.T.Fatalf("the stalled stream still uses %v bytes", usedBytes)
		}
		for err == nil {
			_, err = stream.Recv()
		}
		expectError(c, errs.FromRPC(err), client.ErrOverloaded)
	})
}

func TestWatchLeadAndBackupAreChargedToBudgets(t *testing.T) {
	runWithEdgeMetrics(t, nil, func(c *sim.Cluster, getMetric func(string, string) float64) {
		createGroup(c, "orders", 8)
		conn := dialSmallWindow(c, 0)
		defer conn.Close()
		watch, err := pb.NewGatewayClient(conn).WatchLead(c.T.Context(), new(pb.WatchLeadRequest))
		c.RequireNoError(err)
		_, err = watch.Recv()
		c.RequireNoError(err)
		if getMetric("doyen_budget_used_bytes", "gateway_watchers") == 0 {
			c.T.Error("WatchLead is not charged")
		}
		c.Net.Isolate(sim.CoreIP(0)) // so that the backup waits
		_, err = pb.NewCoreClient(conn).Backup(c.T.Context(), new(pb.BackupRequest))
		c.RequireNoError(err)
		c.WaitUntil("a charge for the backup", time.Second, func() bool { return getMetric("doyen_budget_used_bytes", "gateway_reads") > 0 })
	})
}

func TestTolerantWorkerChangesGatewayWithoutTransferringCheckpoints(t *testing.T) {
	const partitionCount, checkpointBytes = 256, 4096
	sim.Run(t, sim.Options{Edges: 3}, func(c *sim.Cluster) {
		pool := c.NewTolerantWorkerPool(client.Group{Name: "caches", Partitions: partitionCount})
		pool.StartWorker(c.NewClient(0, client.Config{}, 1, 2), client.Worker{Name: "w1"}, func(ctx context.Context, _ int, _ func() []byte, save func([]byte) error) error {
			err := save(make([]byte, checkpointBytes))
			<-ctx.Done()
			return err
		})
		pool.WaitForBalance(10*time.Second, "w1")
		time.Sleep(time.Second)
		host := c.Net.Host(sim.ClientIP(0))
		before := host.Traffic()
		assertNoReassignment(c, pool, func() { c.KillEdge(1) })
		after := host.Traffic()
		if byteCount := after.Sent + after.Received - before.Sent - before.Received; byteCount > partitionCount*checkpointBytes/10 {
			c.T.Errorf("the worker transferred %d bytes", byteCount)
		}
	})
}
