package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/fence"
	"github.com/doyen/doyen/integration/sim"
)

// pipeline writes numbered events, and requires that each is delivered once, in order.
type pipeline struct {
	*sim.Cluster
	directory string
	written   map[string]int // by tenant
	guard     fence.Guard

	mu        sync.Mutex
	delivered map[string]int // by resource
}

func (p *pipeline) appendEvents(tenant string, count int) {
	file, err := os.OpenFile(filepath.Join(p.directory, tenant+".log"), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	p.RequireNoError(err)
	defer file.Close()
	var lines []byte
	for range count {
		lines = fmt.Appendln(lines, p.written[tenant])
		p.written[tenant]++
	}
	_, err = file.Write(lines)
	p.RequireNoError(err)
}

func (p *pipeline) deliverEvents(ctx context.Context, token fence.Token, events []string) error {
	return p.guard.Do(ctx, token, func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, event := range events {
			if expected := strconv.Itoa(p.delivered[token.Resource]); event != expected {
				p.T.Errorf("%s delivered event %s, expected %s", token.Resource, event, expected)
			}
			p.delivered[token.Resource]++
		}
		return nil
	})
}

func (p *pipeline) waitForDelivery() {
	p.T.Helper()
	p.WaitUntil("every event to be delivered", 15*time.Second, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		for tenant, count := range p.written {
			if p.delivered[groupName+"#"+tenant] != count {
				return false
			}
		}
		return true
	})
}

func TestPollerBalancesByLoadAndDeliversEachEventOnce(t *testing.T) {
	directory := t.TempDir()
	sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
		p := &pipeline{Cluster: c, directory: directory, written: map[string]int{}, delivered: map[string]int{}}
		for tenant := range 20 {
			p.appendEvents(strconv.Itoa(tenant), 1)
		}
		stopInstance := map[string]context.CancelFunc{}
		for i, name := range []string{"a", "b"} {
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			stopInstance[name] = cancel
			instance := poller{c.NewClient(i, client.Config{Name: name}, 0), feedDirectory(directory), p.deliverEvents}
			c.Go(func() {
				if err := instance.run(ctx); err != nil {
					c.T.Error(err)
				}
			})
		}
		p.waitForDelivery()

		// Two tenants of one instance become busy, and end on different instances.
		router, err := c.NewClient(2, client.Config{}, 0).Router(c.T.Context(), groupName)
		c.RequireNoError(err)
		var busy []string
		for owner := range router.Owners() {
			if owner.Worker == "a" && len(busy) < 2 {
				busy = append(busy, owner.Name)
			}
		}
		for range 60 {
			p.appendEvents(busy[0], 50)
			p.appendEvents(busy[1], 50)
			time.Sleep(time.Second)
		}
		if first, second := router.Locate(busy[0]).Worker, router.Locate(busy[1]).Worker; first == second {
			c.T.Errorf("both busy tenants are on %q after a minute", first)
		}

		// A tenant is added, another is removed, and an instance stops.
		p.appendEvents("Acme Ltd", 3)
		p.waitForDelivery()
		c.RequireNoError(os.Remove(filepath.Join(directory, busy[0]+".log")))
		stopInstance["a"]()
		p.appendEvents(busy[1], 5)
		p.waitForDelivery()
		c.WaitUntil("the removal and the hand-off", 15*time.Second, func() bool {
			return router.Locate(busy[0]).Partition == -1 && router.Locate("Acme Ltd").Worker == "b"
		})
	})
}
