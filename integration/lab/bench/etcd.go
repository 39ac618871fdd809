//go:build linux

package main

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/doyen/doyen/integration/procs"
)

// etcdCluster is three etcd members with default settings.
type etcdCluster struct {
	toolsDirectory string
	members        []*procs.Process
	addrs          []string
	adminClients   []*clientv3.Client // indexed by member
}

func startEtcd(t *trial, host procs.Host, toolsDirectory string) *etcdCluster {
	e := &etcdCluster{toolsDirectory: toolsDirectory}
	var peerURLs, initialCluster []string
	for i := range 3 {
		e.addrs, peerURLs = append(e.addrs, procs.ReserveAddr(t)), append(peerURLs, "http://"+procs.ReserveAddr(t))
		initialCluster = append(initialCluster, fmt.Sprintf("m%d=%s", i, peerURLs[i]))
	}
	for i, addr := range e.addrs {
		e.members = append(e.members, host.Start(t, filepath.Join(toolsDirectory, "etcd"),
			"--name", fmt.Sprint("m", i), "--data-dir", t.TempDir(), "--initial-cluster", strings.Join(initialCluster, ","),
			"--listen-client-urls", "http://"+addr, "--advertise-client-urls", "http://"+addr,
			"--listen-peer-urls", peerURLs[i], "--initial-advertise-peer-urls", peerURLs[i]))
	}
	for _, addr := range e.addrs {
		e.adminClients = append(e.adminClients, dialEtcd(t, addr, nil))
	}
	e.waitForLeader(t)
	return e
}

func dialEtcd(t *trial, addr string, host *faultyHost) *clientv3.Client {
	var options []grpc.DialOption
	if host != nil {
		options = append(options, grpc.WithContextDialer(host.Dial))
	}
	c := newEtcdClient(t, []string{addr}, options...)
	t.Cleanup(func() { c.Close() })
	return c
}

func newEtcdClient(t *trial, endpoints []string, options ...grpc.DialOption) *clientv3.Client {
	c, err := clientv3.New(clientv3.Config{Endpoints: endpoints, Logger: zap.NewNop(), DialOptions: options})
	t.requireNoError(err)
	return c
}

func (e *etcdCluster) waitForStatus(t *trial, memberIndex int) (status *clientv3.StatusResponse) {
	t.waitUntil("an etcd member to have a leader", func() (err error) {
		ctx, cancel := context.WithTimeout(t.ctx, time.Second)
		defer cancel()
		_, err = e.adminClients[memberIndex].Get(ctx, "any")
		if err == nil {
			status, err = e.adminClients[memberIndex].Status(ctx, e.addrs[memberIndex])
		}
		return err
	})
	return status
}

func (e *etcdCluster) waitForLeader(t *trial) int {
	return pollForLeader(t, "an etcd leader", func(i int) bool {
		status := e.waitForStatus(t, i)
		return status.Leader == status.Header.MemberId
	})
}

func (e *etcdCluster) getProcess(i int) *procs.Process { return e.members[i] }
func (e *etcdCluster) readTerm(t *trial) float64 {
	return float64(e.waitForStatus(t, e.waitForLeader(t)).RaftTerm)
}

// routingPolicy selects the member that each client connection dials.
type routingPolicy struct {
	name         string
	leaderOffset func(connection int) int // added to the leader's index
}

var (
	routeToLeader   = routingPolicy{"at the leader", func(int) int { return 0 }}
	routeRoundRobin = routingPolicy{"spread over the members", func(i int) int { return i }}
	routeToFollower = routingPolicy{"at a follower", func(int) int { return 1 }}
)

func (policy routingPolicy) selectMember(t *trial, e replicaSet, connectionIndex int) int {
	return (e.waitForLeader(t) + policy.leaderOffset(connectionIndex)) % 3
}

func (e *etcdCluster) dial(t *trial, policy routingPolicy, options sessionOptions) *clientv3.Client {
	return dialEtcd(t, e.addrs[policy.selectMember(t, e, options.index)], options.host)
}

func (e *etcdCluster) openSession(t *trial, policy routingPolicy, options sessionOptions) *concurrency.Session {
	session, err := concurrency.NewSession(e.dial(t, policy, options), concurrency.WithTTL(int(cmp.Or(options.ttl, time.Minute).Seconds())))
	t.requireNoError(err)
	if options.host == nil {
		t.Cleanup(func() { session.Close() })
	}
	return session
}

func (e *etcdCluster) newMutexStrategy(policy routingPolicy) lockStrategy {
	return lockStrategy{"concurrency.Mutex " + policy.name, func(t *trial, options sessionOptions) locker {
		session := e.openSession(t, policy, options)
		return func(ctx context.Context, name string) (lease, error) {
			mutex := concurrency.NewMutex(session, name)
			return releaseFunc(mutex.Unlock), mutex.Lock(ctx)
		}
	}}
}

// newTransactionStrategy retries immediately while the lock is held. Unlike a queue it is not fair
// to waiters, but it can be faster.
func (e *etcdCluster) newTransactionStrategy(policy routingPolicy) lockStrategy {
	return lockStrategy{"transaction and delete " + policy.name, func(t *trial, options sessionOptions) locker {
		session := e.openSession(t, policy, options)
		c := session.Client()
		return func(ctx context.Context, name string) (lease, error) {
			for {
				created, err := c.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(name), "=", 0)).
					Then(clientv3.OpPut(name, "", clientv3.WithLease(session.Lease()))).Commit()
				if err != nil {
					return nil, err
				}
				if created.Succeeded {
					return releaseFunc(func(ctx context.Context) error {
						deleted, err := c.Delete(ctx, name)
						if err == nil && deleted.Deleted != 1 {
							return errNotHeld
						}
						return err
					}), nil
				}
			}
		}
	}}
}

var errNotHeld = errors.New("released a lock that was not held")

// newHTTPStrategy locks through etcd's JSON gateway, using the lock service or a transaction.
func (e *etcdCluster) newHTTPStrategy(policy routingPolicy, useLockService bool) lockStrategy {
	name := "/v3/kv/txn and deleterange "
	if useLockService {
		name = "/v3/lock/lock and unlock "
	}
	return lockStrategy{name + policy.name, func(t *trial, options sessionOptions) locker {
		session, httpClient := e.openSession(t, policy, options), newHTTPClient(t)
		type jsonResponse struct {
			Key, Deleted string
			Succeeded    bool
		}
		postJSON := func(ctx context.Context, path, format string, args ...any) (response jsonResponse, err error) {
			body, err := fetchBody(ctx, httpClient, http.MethodPost, "http://"+session.Client().Endpoints()[0]+path, fmt.Appendf(nil, format, args...))
			if err == nil {
				err = json.Unmarshal(body, &response)
			}
			return response, err
		}
		return func(ctx context.Context, name string) (lease, error) {
			key := base64.StdEncoding.EncodeToString([]byte(name))
			if useLockService {
				locked, err := postJSON(ctx, "/v3/lock/lock", `{"name":%q,"lease":"%d"}`, key, session.Lease())
				return releaseFunc(func(ctx context.Context) error {
					_, err := postJSON(ctx, "/v3/lock/unlock", `{"key":%q}`, locked.Key)
					return err
				}), err
			}
			created, err := postJSON(ctx, "/v3/kv/txn",
				`{"compare":[{"key":%[1]q,"target":"CREATE","createRevision":"0"}],"success":[{"requestPut":{"key":%[1]q,"lease":"%d"}}]}`, key, session.Lease())
			if err == nil && !created.Succeeded {
				err = errors.New("the transaction failed to acquire a free lock")
			}
			return releaseFunc(func(ctx context.Context) error {
				deleted, err := postJSON(ctx, "/v3/kv/deleterange", `{"key":%q}`, key)
				if err == nil && deleted.Deleted != "1" {
					return errNotHeld
				}
				return err
			}), err
		}
	}}
}
