package core

import (
	"bytes"
	"flag"
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"github.com/doyen/doyen/integration/simnet"
	"github.com/doyen/doyen/proto/limits"
)

var chaosSeeds = flag.Uint64("seeds", 4, "how many schedules of random faults to try")

// injectRandomFault injects one fault, most often on the leader, or repairs all faults.
func (c *cluster) injectRandomFault(random *rand.Rand) {
	core := c.cores[random.IntN(len(c.cores))]
	if leader := c.findLeader(); leader != nil && random.IntN(2) == 0 {
		core = leader
	}
	switch random.IntN(9) {
	case 0, 1:
		core.crashNode()
	case 2:
		core.disk.stallWrites()
	case 3:
		core.disk.failWrites(syscall.EIO)
	case 4:
		core.disk.setWriteDelay(time.Duration(random.IntN(300)) * time.Millisecond)
	case 5:
		c.network.Block(core.ip, c.cores[random.IntN(len(c.cores))].ip)
	default:
		c.repairAllFaults()
	}
}

// crashNode kills the core and discards any stalled write.
func (core *testCore) crashNode() {
	core.disk.resumeWrites(syscall.EIO)
	core.killNode()
	core.disk.clearFaults()
}

func (c *cluster) repairAllFaults() {
	c.network.Heal()
	for _, core := range c.cores {
		core.disk.clearFaults()
		if core.Node == nil {
			c.requireNoError(core.startNode())
		}
	}
}

func (c *cluster) checkLedgersEqual() error {
	var first []byte
	for _, core := range c.cores {
		var state bytes.Buffer
		c.requireNoError(core.replica.FSM.CaptureSnapshot().Encode(&state))
		if first == nil {
			first = state.Bytes()
		} else if !bytes.Equal(first, state.Bytes()) {
			return fmt.Errorf("the ledgers of c1 and %s differ", core.cfg.Name)
		}
	}
	return nil
}

func TestRandomFaultsPreserveGrantsAndLedgerEquality(t *testing.T) {
	for seed := range *chaosSeeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			runSimulation(t, 3+2*int(seed%2), func(t *testing.T, c *cluster) {
				c.network.SetDefaultLink(simnet.Link{Delay: time.Millisecond, Jitter: 5 * time.Millisecond})
				for _, core := range c.cores {
					core.cfg.SnapshotBytes, core.cfg.MaxTTL = 16<<10, limits.AbsoluteMaxTTL
				}
				c.startCores(c.cores...)
				client := &testClient{c: c, ttl: limits.AbsoluteMaxTTL}
				client.openSession()
				random, granted := rand.New(rand.NewPCG(seed, 0)), map[string]uint64{}
				for step := range 150 {
					if random.IntN(3) == 0 {
						c.injectRandomFault(random)
					}
					name := fmt.Sprint("lock", step)
					if reply, err := client.submitOnce(client.newAcquireCommand(name, nil)); err == nil {
						granted[name] = client.recordGrant(reply)
					} else {
						time.Sleep(time.Duration(random.IntN(500)) * time.Millisecond)
					}
				}
				for _, core := range c.cores {
					core.disk.setWriteDelay(0)
				}
				c.repairAllFaults()
				time.Sleep(5 * time.Second)
				c.expectVoters(c.cores...)
				if len(granted) < 10 {
					t.Errorf("only %d grants were acknowledged", len(granted))
				}
				for _, lock := range client.listLocks() {
					if granted[lock.GetName()] == lock.GetEpoch() {
						delete(granted, lock.GetName())
					}
				}
				if len(granted) > 0 {
					t.Errorf("lost %v", granted)
				}
				c.waitUntil(time.Second, c.checkLedgersEqual)
			})
		})
	}
}
