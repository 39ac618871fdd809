package main

import (
	"bytes"
	"context"
	"encoding/json"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/sim"
)

// parsePrices returns the last price list of each supplier in a worker's output.
func parsePrices(t *testing.T, output string) (lists [supplierCount]priceList) {
	for text := range strings.Lines(output[:strings.LastIndex(output, "\n")+1]) {
		var line struct {
			Supplier int
			Prices   priceList
		}
		if err := json.Unmarshal([]byte(text), &line); err != nil {
			t.Fatal(err)
		}
		lists[line.Supplier] = line.Prices
	}
	return lists
}

// countCorrect counts the suppliers whose true prices one of the outputs has.
func countCorrect(t *testing.T, expected [supplierCount]priceList, first, second string) (count int) {
	firstLists, secondLists := parsePrices(t, first), parsePrices(t, second)
	for supplier, prices := range expected {
		if maps.Equal(firstLists[supplier], prices) || maps.Equal(secondLists[supplier], prices) {
			count++
		}
	}
	return count
}

type handlerTransport struct{ http.Handler }

func (h handlerTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	recorder := httptest.NewRecorder()
	h.ServeHTTP(recorder, r)
	return recorder.Result(), nil
}

type lockedBuffer struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (b *lockedBuffer) Write(data []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Write(data)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.String()
}

func TestPricesAreReconciledAfterSplit(t *testing.T) {
	sim.Run(t, sim.Options{Edges: 2}, func(c *sim.Cluster) {
		suppliers := newSimulator()
		var outputs [2]lockedBuffer
		for i, site := range []string{"warehouse", "shop"} {
			p := poller{http: &http.Client{Transport: handlerTransport{suppliers}}, suppliersURL: "http://suppliers", output: log.New(&outputs[i], "", 0)}
			cl := c.NewClient(i, client.Config{Name: site}, i)
			c.Go(func() { _ = p.pollSuppliers(context.Background(), cl, site) }) // it returns when the client closes
		}
		time.Sleep(3 * time.Second)
		c.Net.Partition([]string{sim.EdgeIP(0), sim.ClientIP(0)}, []string{sim.EdgeIP(1), sim.ClientIP(1)})
		time.Sleep(12 * time.Second)

		recorder := httptest.NewRecorder()
		suppliers.ServeHTTP(recorder, httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/pause", nil))
		var expected [supplierCount]priceList
		c.RequireNoError(json.Unmarshal(recorder.Body.Bytes(), &expected))
		time.Sleep(time.Second)
		if count := countCorrect(t, expected, outputs[0].String(), outputs[1].String()); count != 0 {
			t.Fatalf("%d suppliers' prices are complete before the heal, so a merge is not tested", count)
		}
		c.Net.Heal()
		c.WaitUntil("the true prices", 20*time.Second, func() bool {
			return countCorrect(t, expected, outputs[0].String(), outputs[1].String()) == supplierCount
		})
	})
}
