package demo

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
)

func TestHotPartitionScenarioEvensOutLoadAgainOnRepeat(t *testing.T) {
	loadRow := regexp.MustCompile(`(?m)^  w\d +\d+ +(\d+) +(\d+)$`)
	for _, workerCount := range []int{2, maxWorkers} {
		t.Run(fmt.Sprint("workers=", workerCount), func(t *testing.T) {
			sim.Run(t, sim.Options{Cores: 1, Edges: 1}, func(c *sim.Cluster) {
				var tenants tenantSet
				var sdk *client.Client
				for i := range workerCount {
					workerClient := c.NewClient(i, client.Config{}, 0)
					c.Go(func() { _ = tenants.work(context.Background(), workerClient) }) // a failure makes the scenario time out
					sdk = workerClient
				}
				for range 2 {
					var output strings.Builder
					c.RequireNoError(tenants.showHotPartition(c.T.Context(), &output, sdk, workerCount))
					c.T.Log(&output)
					var peakLoads, finalLoads []int
					for _, row := range loadRow.FindAllStringSubmatch(output.String(), -1) {
						peakLoad, _ := strconv.Atoi(row[1]) // the pattern matches only digits
						finalLoad, _ := strconv.Atoi(row[2])
						peakLoads, finalLoads = append(peakLoads, peakLoad), append(finalLoads, finalLoad)
					}
					meanLoad := float64(workerCount*tenantsPerWorker*normalLoad+hotLoad-normalLoad) / float64(workerCount)
					if len(finalLoads) != workerCount || float64(slices.Max(peakLoads)) < 1.25*meanLoad || float64(slices.Max(finalLoads)) > 1.2*meanLoad {
						c.T.Errorf("the loads went from %v to %v, expected the highest to fall from 1.25 to 1.2 times the mean of %v or less", peakLoads, finalLoads, meanLoad)
					}
				}
			})
		})
	}
}
