package membership

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"
)

func TestClusterConvergesAfterRandomFaults(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			runSimulation(t, func(c *cluster) {
				random := rand.New(rand.NewPCG(seed, 0))
				e := make([]*edge, 7)
				start := func(i int) {
					e[i] = c.startEdge(i+1, withSeeds(1, 2, 3), func(cfg *Config) {
						cfg.NoLead = i == 1 || i == 5
						if seed >= 8 { // a paced tree
							cfg.treeThreshold, cfg.relayCount, cfg.membersPerTick = 4, 2, 3
						}
					})
				}
				for i := range e {
					start(i)
				}
				for range 30 {
					order := random.Perm(len(e))
					a, b := order[0], order[1]
					_, err := e[b].SetTags(map[string]string{"peer": e[a].ip}, nil)
					requireNoError(t, err)
					switch random.IntN(7) {
					case 0:
						e[a].kill()
						start(a)
					case 1:
						_ = e[a].Leave(c.t.Context()) // Leave fails if the edge is partitioned from its leader.
						e[a].kill()
						start(a)
					case 2:
						c.net.Block(e[a].ip, e[b].ip)
					case 3:
						c.net.Partition(listIPs(e[a], e[b], e[order[2]]), listIPs(e[order[3]], e[order[4]], e[order[5]], e[order[6]]))
					case 4:
						c.net.Isolate(e[a].ip)
					case 5:
						c.net.ResetConns(e[a].ip, e[b].ip)
					case 6:
						c.net.Heal()
					}
					time.Sleep(time.Duration(random.IntN(3000)) * time.Millisecond)
				}
				c.net.Heal()
				c.waitForConvergence(20*time.Second, e...)

				time.Sleep(5 * time.Second)
				leader := e[0].getView().Leader
				time.Sleep(10 * time.Second)
				c.waitForConvergence(0, e...)
				if v := e[0].getView(); v.Leader != leader || leader.NoLead || !v.Stable {
					t.Errorf("after %+v came %+v", leader, v)
				}
			})
		})
	}
}
