package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"time"

	"github.com/doyen/doyen/gateway/client"
)

const (
	supplierCount = 4
	pollInterval  = 200 * time.Millisecond
)

// update is a supplier's new price for one item. A supplier's queue gives each update to one
// site, so while both sites poll, neither gets all of them.
type update struct {
	Item     string `json:"item"`
	Cents    int    `json:"cents"`
	Sequence int    `json:"sequence"`
}

// priceList is a supplier's checkpoint: the latest update of each item.
type priceList map[string]update

func (prices priceList) applyUpdate(u update) (hasChanged bool) {
	if u.Sequence <= prices[u.Item].Sequence {
		return false
	}
	prices[u.Item] = u
	return true
}

func decodePrices(checkpoint []byte) (priceList, error) {
	prices := priceList{}
	if len(checkpoint) == 0 {
		return prices, nil
	}
	err := json.Unmarshal(checkpoint, &prices)
	return prices, err
}

// mergePrices takes the later update of each item, so merging one list twice changes nothing.
func mergePrices(_ *client.Claim, current, other []byte) ([]byte, error) {
	prices, err := decodePrices(current)
	if err != nil {
		return nil, err
	}
	otherPrices, err := decodePrices(other)
	if err != nil {
		return nil, err
	}
	for _, u := range otherPrices {
		prices.applyUpdate(u)
	}
	return json.Marshal(prices)
}

type poller struct {
	http         *http.Client
	suppliersURL string
	output       *log.Logger
}

func (p poller) pollSuppliers(ctx context.Context, c *client.Client, site string) error {
	group := client.Group{Name: "suppliers", Partitions: supplierCount, Worker: client.Worker{Zone: site}, MergeCheckpoints: mergePrices}
	return c.WorkTolerant(ctx, group, p.pollSupplier)
}

// pollSupplier is called again, with the merged checkpoint, after each overlap.
func (p poller) pollSupplier(ctx context.Context, claim *client.Claim) error {
	prices, err := decodePrices(claim.Checkpoint())
	if err != nil {
		return err
	}
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for savedSequence, isFirst := 0, true; ; isFirst = false {
		u, err := p.fetchUpdate(ctx, claim.ID, savedSequence)
		if err != nil {
			return err
		}
		if prices.applyUpdate(u) || isFirst {
			if err := p.savePrices(claim, prices); err != nil {
				return err
			}
		}
		savedSequence = u.Sequence
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
	}
}

func (p poller) savePrices(claim *client.Claim, prices priceList) error {
	checkpoint, err := json.Marshal(prices)
	if err == nil {
		err = claim.Save(checkpoint)
	}
	if err == nil {
		p.output.Printf(`{"supplier":%d,"prices":%s}`, claim.ID, checkpoint)
	}
	return err
}

// fetchUpdate acknowledges savedSequence, and returns the supplier's next update, or the zero update.
func (p poller) fetchUpdate(ctx context.Context, supplier, savedSequence int) (u update, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, fmt.Sprintf("%s/updates/%d/%d", p.suppliersURL, supplier, savedSequence), nil)
	if err != nil {
		return u, err
	}
	response, err := p.http.Do(request)
	if err != nil {
		return u, err
	}
	defer response.Body.Close()
	err = json.NewDecoder(response.Body).Decode(&u)
	return u, err
}
