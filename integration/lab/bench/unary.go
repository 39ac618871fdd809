//go:build linux

package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strconv"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/leasetime"
	"github.com/doyen/doyen/proto/limits"
	"github.com/doyen/doyen/proto/transport"
)

// This file calls Doyen's unary API directly, without the SDK.

func dialGateway(t *trial, host transport.Host, addr string) pb.GatewayClient {
	conn, err := transport.Endpoint{Host: host}.Connect(addr)
	t.requireNoError(err)
	t.Cleanup(func() { conn.Close() })
	return pb.NewGatewayClient(conn)
}

func (d *doyenCluster) newGRPCClient(t *trial) pb.GatewayClient {
	return dialGateway(t, nil, d.gateway.Addr)
}

func (d *doyenCluster) newJSONClient(t *trial) pb.GatewayClient {
	return pb.NewGatewayClient(jsonConn{httpClient: newHTTPClient(t), addr: d.gateway.HTTP})
}

// jsonConn sends unary calls through the HTTP API, so that gRPC and HTTP share workload code.
type jsonConn struct {
	grpc.ClientConnInterface
	httpClient *http.Client
	addr       string
}

var httpRoutes = map[string]struct{ method, path string }{
	pb.Gateway_OpenSession_FullMethodName:  {http.MethodPost, "/v1/sessions"},
	pb.Gateway_RenewSession_FullMethodName: {http.MethodPost, "/v1/sessions/renew"},
	pb.Gateway_CloseSession_FullMethodName: {http.MethodPost, "/v1/sessions/close"},
	pb.Gateway_AcquireLock_FullMethodName:  {http.MethodPost, "/v1/locks/acquire"},
	pb.Gateway_ReleaseLock_FullMethodName:  {http.MethodPost, "/v1/locks/release"},
	pb.Gateway_ListLocks_FullMethodName:    {http.MethodGet, "/v1/locks"},
	pb.Gateway_ListGroups_FullMethodName:   {http.MethodGet, "/v1/groups"},
	pb.Gateway_ListOwners_FullMethodName:   {http.MethodGet, "/v1/groups/owners"},
	pb.Gateway_ListWorkers_FullMethodName:  {http.MethodGet, "/v1/groups/workers"},
	pb.Gateway_ListMembers_FullMethodName:  {http.MethodGet, "/v1/members"},
	pb.Gateway_History_FullMethodName:      {http.MethodGet, "/v1/history"},
	pb.Gateway_Explain_FullMethodName:      {http.MethodGet, "/v1/explain"},
}

// Invoke implements grpc.ClientConnInterface.
func (c jsonConn) Invoke(ctx context.Context, method string, request, reply any, _ ...grpc.CallOption) (err error) {
	route := httpRoutes[method]
	target := url.URL{Scheme: "http", Host: c.addr, Path: route.path}
	var body []byte
	if route.method == http.MethodGet {
		query := make(url.Values)
		for field, value := range request.(proto.Message).ProtoReflect().Range {
			query.Set(field.JSONName(), value.String())
		}
		target.RawQuery = query.Encode()
	} else {
		body, err = protojson.Marshal(request.(proto.Message))
	}
	if err != nil {
		return err
	}
	body, err = fetchBody(ctx, c.httpClient, route.method, target.String(), body)
	if err != nil {
		return err
	}
	return protojson.Unmarshal(body, reply.(proto.Message))
}

// openSession opens a session with the default TTL. After initialDelay, it renews the session every
// renewalInterval until the trial ends.
func openSession(t *trial, gateway pb.GatewayClient, initialDelay time.Duration) string {
	opened, err := gateway.OpenSession(t.ctx, &pb.OpenSessionRequest{Name: newUniqueName()})
	t.requireNoError(err)
	t.goroutines.Go(func() {
		defer func() {
			ctx, cancel := context.WithTimeout(context.Background(), limits.DefaultTTL)
			defer cancel()
			_, _ = gateway.CloseSession(ctx, &pb.SessionRequest{Session: opened.Session}) // On failure, the session expires.
		}()
		t.sleep(initialDelay)
		for tick := time.Tick(renewalInterval); ; {
			_, err := gateway.RenewSession(t.ctx, &pb.SessionRequest{Session: opened.Session})
			t.requireNoError(err)
			select {
			case <-tick:
			case <-t.ctx.Done():
				return
			}
		}
	})
	return opened.Session
}

var renewalInterval = leasetime.GetRenewalInterval(limits.DefaultTTL)

func newUnaryStrategy(name string, dial func(*trial) pb.GatewayClient) lockStrategy {
	return lockStrategy{name, func(t *trial, _ sessionOptions) locker {
		gateway := dial(t)
		session := openSession(t, gateway, renewalInterval)
		var requestCounter atomic.Int64
		return func(ctx context.Context, name string) (lease, error) {
			id := strconv.FormatInt(requestCounter.Add(1), 10)
			granted, err := gateway.AcquireLock(ctx, &pb.AcquireLockRequest{Session: session, Name: name, RequestId: id})
			return releaseFunc(func(ctx context.Context) error {
				response, err := gateway.ReleaseLock(ctx, &pb.ReleaseLockRequest{Session: session, Name: name, Epoch: granted.Epoch})
				if err == nil && !response.Released {
					return errNotHeld
				}
				return err
			}), err
		}
	}}
}

const idleSessionCount = 10_000

// getRenewalWindow rounds m.Duration up to a multiple of both systems' renewal intervals, because
// etcd's client sends renewals in bursts.
func getRenewalWindow(m *measurement) time.Duration {
	const commonMultiple = 2 * time.Second
	return (m.Duration + commonMultiple - 1).Truncate(commonMultiple)
}

// measureKeepAlive renews each session at a random offset, as separate processes would.
// Synchronized renewals would batch better and understate the core's CPU usage.
func (d *doyenCluster) measureKeepAlive(m *measurement) {
	var gateways []pb.GatewayClient
	for range connectionCount {
		gateways = append(gateways, d.newGRPCClient(m.trial))
	}
	sessionCount := m.scaleCount(idleSessionCount)
	m.runParallel(sessionCount, 256, func(i int) { openSession(m.trial, gateways[i%connectionCount], rand.N(renewalInterval)) })
	m.sleep(renewalInterval)
	var gatewayCPU []float64
	m.runRounds(func() float64 {
		rates := measureUsageRates(m.trial, getRenewalWindow(m), d.gateway.Process, d.getProcess(0), d.getProcess(1), d.getProcess(2))
		gatewayCPU = append(gatewayCPU, rates[0].cpuSeconds)
		return sumCPU(rates[1:])
	})
	m.remark = fmt.Sprintf("the gateway used a further %s", unitCPUs.format(computeMedian(gatewayCPU)))
}
