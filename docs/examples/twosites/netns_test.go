//go:build system

package main

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/doyen/doyen/integration/netns"
	"github.com/doyen/doyen/integration/procs"
)

func TestPricesAreReconciledAcrossNetworkNamespaces(t *testing.T) {
	binary := filepath.Join(t.TempDir(), "twosites")
	if output, err := exec.CommandContext(t.Context(), "go", "build", "-o", binary, ".").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	network := netns.New(t)
	cluster := procs.Start(t, procs.Options{Edges: 2, SelectHost: network.Host})
	supplierHost := network.Host("suppliers")
	url := "http://" + supplierHost.IP + ":8000"
	supplierHost.Start(t, binary, "-simulate", supplierHost.IP+":8000")
	var workers []*procs.Process
	for i, site := range []string{"warehouse", "shop"} {
		edge := cluster.Edges[i]
		workers = append(workers, edge.Host.Start(t, binary, "-gateway", edge.Addr, "-site", site, "-suppliers", url))
	}
	for _, w := range workers {
		w.WaitForOutput("prices")
	}

	network.Partition([]string{"e1"}, []string{"e2"})
	splitTime := time.Now()
	procs.WaitUntil(t, "both sites to poll every supplier", func() error {
		for _, w := range workers {
			if lists := parsePrices(t, w.Stdout()); slices.ContainsFunc(lists[:], func(prices priceList) bool { return prices == nil }) {
				return fmt.Errorf("a site has %v", lists)
			}
		}
		return nil
	})
	t.Logf("both sites polled every supplier %v after the split", time.Since(splitTime))
	var expected [supplierCount]priceList
	readTruePrices := func(args ...string) {
		if err := json.Unmarshal([]byte(supplierHost.Run(t, append([]string{"curl", "--silent", "--noproxy", "*"}, args...)...).Stdout), &expected); err != nil {
			t.Fatal(err)
		}
	}
	procs.WaitUntil(t, "each site to miss some of the other's updates", func() error {
		readTruePrices(url + "/prices")
		for supplier, prices := range expected {
			for _, w := range workers {
				if missedCount := countMissed(prices, parsePrices(t, w.Stdout())[supplier]); missedCount < 5 {
					return fmt.Errorf("a site has missed %d updates of supplier %d", missedCount, supplier)
				}
			}
		}
		return nil
	})
	readTruePrices("--request", "POST", url+"/pause")

	network.Heal()
	procs.WaitUntil(t, "the true prices", func() error {
		if count := countCorrect(t, expected, workers[0].Stdout(), workers[1].Stdout()); count != supplierCount {
			return fmt.Errorf("%d of %d suppliers have them", count, supplierCount)
		}
		return nil
	})
}

func countMissed(expected, actual priceList) (count int) {
	for item, u := range expected {
		if actual[item].Sequence < u.Sequence {
			count++
		}
	}
	return count
}
