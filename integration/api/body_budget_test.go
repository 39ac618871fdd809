package api

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/limits"
)

// getBudgetMetric returns the sum of one budget's gauge or counter over the cluster.
func (c *cluster) getBudgetMetric(metricName, budgetName string) (sum float64) {
	for _, registry := range c.metrics {
		families, err := registry.Gather()
		requireNoError(c.t, err)
		for _, family := range families {
			for _, metric := range family.Metric {
				if family.GetName() == metricName && metric.Label[0].GetValue() == budgetName {
					sum += metric.GetGauge().GetValue() + metric.GetCounter().GetValue()
				}
			}
		}
	}
	return sum
}

// sendPartialRequest sends a POST's header and the start of its body on a new connection.
func sendPartialRequest(t *testing.T, addr, lengthHeader, bodyPrefix string) net.Conn {
	conn, err := net.Dial("tcp", addr)
	requireNoError(t, err)
	t.Cleanup(func() { conn.Close() })
	requireNoError(t, conn.SetDeadline(time.Now().Add(waitTimeout)))
	_, err = fmt.Fprintf(conn, "POST /v1/groups/sync HTTP/1.1\r\nHost: localhost\r\n%s\r\n\r\n%s", lengthHeader, bodyPrefix)
	requireNoError(t, err)
	return conn
}

func readErrorResponse(t *testing.T, conn net.Conn) (statusCode int, retryAfter string, e *pb.Error) {
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	requireNoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	requireNoError(t, err)
	e = new(pb.Error)
	requireNoError(t, protojson.Unmarshal(body, e))
	return response.StatusCode, response.Header.Get("Retry-After"), e
}

func TestBodyLimitsAreCheckedBeforeDecoding(t *testing.T) {
	t.Parallel()
	gateway := startCluster(t, 1).connectPlaintext(0)
	for _, c := range []struct{ body, expected string }{
		{`{"held":[` + strings.Repeat("{},", 340_000) + `{}]}`, "limit of 8000"},
		{`{"held":[` + strings.Repeat("["+strings.Repeat("0,", 99)+"0],", 1000) + `{}]}`, "limit of 65536"},
		{`{"held":` + strings.Repeat("[", 100_000), "limit of 8"},
	} {
		for _, isChunked := range []bool{false, true} {
			r := gateway.newRequest("POST", "/v1/groups/sync", c.body)
			if isChunked {
				r.ContentLength = -1
			}
			err := gateway.callJSON(r, new(pb.SyncGroupResponse))
			expectCode(t, err, pb.Code_LIMIT)
			if !strings.Contains(err.Error(), c.expected) {
				t.Errorf("got %v, expected %q", err, c.expected)
			}
		}
	}
	err := gateway.callJSON(gateway.newRequest("POST", "/v1/sessions", `{"`+strings.Repeat("x", 500_000)+`":1}`), new(pb.Done))
	expectCode(t, err, pb.Code_INVALID)
	if length := len(err.Error()); length > 1000 {
		t.Errorf("the error for a long field name has %d bytes", length)
	}
}

func TestOversizedBodyIsRefusedBeforeItIsSent(t *testing.T) {
	t.Parallel()
	addr := startCluster(t, 1).edges[0].HTTPAddr()
	chunk := fmt.Sprintf("%x\r\n%s", 2*limits.MessageBytes, strings.Repeat(" ", limits.MessageBytes+1))
	for lengthHeader, bodyPrefix := range map[string]string{"Content-Length: 1048577": "", "Transfer-Encoding: chunked": chunk} {
		if statusCode, _, e := readErrorResponse(t, sendPartialRequest(t, addr, lengthHeader, bodyPrefix)); statusCode != http.StatusRequestEntityTooLarge {
			t.Errorf("%s: got %d and %v, expected 413", lengthHeader, statusCode, e)
		}
	}
}

func TestStalledBodiesAreRefusedOrTimedOutAndSmallCallsSucceed(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	gateway := c.connectPlaintext(0)
	session, worker := gateway.openSession("job"), newPoller(gateway, "w", pb.Mode_FENCED, 64)
	worker.syncUntilHeld(64)
	var conns []net.Conn
	for length := limits.MessageBytes; length > 32<<10; length = length * 2 / 3 { // shorter bodies fill what longer ones leave
		for range 20 {
			conns = append(conns, sendPartialRequest(t, c.edges[0].HTTPAddr(), fmt.Sprint("Content-Length: ", length), "{"))
		}
	}
	requireNoError(t, gateway.post("/v1/sessions/renew", &pb.SessionRequest{Session: session}, new(pb.RenewSessionResponse)))
	requireNoError(t, gateway.post("/v1/groups/sync", worker.buildRequest(), new(pb.SyncGroupResponse)))
	gateway.acquireLock(session, "a")

	statusCounts := map[int]int{}
	for _, conn := range conns {
		statusCode, retryAfter, e := readErrorResponse(t, conn)
		statusCounts[statusCode]++
		if statusCode == http.StatusTooManyRequests && (retryAfter != "1" || e.Code != pb.Code_OVERLOADED || !strings.Contains(e.Message, "http_bodies budget of 64 MiB")) {
			t.Fatalf("the refusal is %v with Retry-After %q", e, retryAfter)
		}
	}
	if len(statusCounts) != 2 || statusCounts[http.StatusTooManyRequests] == 0 || statusCounts[http.StatusRequestTimeout] == 0 {
		t.Fatalf("got statuses %v, expected 408 and 429", statusCounts)
	}
	if count := c.getBudgetMetric("doyen_budget_refusals_total", "http_bodies"); int(count) != statusCounts[http.StatusTooManyRequests] {
		t.Errorf("the metric counts %v refusals of %v", count, statusCounts)
	}
	waitUntil(t, "an empty budget", func() bool { return c.getBudgetMetric("doyen_budget_used_bytes", "http_bodies") == 0 })
}
