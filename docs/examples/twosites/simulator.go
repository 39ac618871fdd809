package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"
)

const (
	itemCount = 40 // keeps a price list within a checkpoint's 4 KiB
	// redeliveryDelay is how long an update waits for its acknowledgement.
	redeliveryDelay = 3 * time.Second
)

type delivery struct {
	update
	dueTime time.Time
}

// supplier is a simulated queue of updates, which has a new one for each poll.
type supplier struct {
	sequence       int
	prices         priceList
	unacknowledged []delivery
}

// takeUpdate returns the zero update if there is none to deliver.
func (s *supplier) takeUpdate(acknowledged string, isPaused bool) (u update) {
	s.unacknowledged = slices.DeleteFunc(s.unacknowledged, func(d delivery) bool { return strconv.Itoa(d.Sequence) == acknowledged })
	switch {
	case len(s.unacknowledged) > 0 && time.Now().After(s.unacknowledged[0].dueTime):
		u, s.unacknowledged = s.unacknowledged[0].update, s.unacknowledged[1:]
	case isPaused:
		return u
	default:
		s.sequence++
		u = update{Item: fmt.Sprint("item-", s.sequence%itemCount), Cents: 100 + s.sequence*37%900, Sequence: s.sequence}
		s.prices.applyUpdate(u)
	}
	s.unacknowledged = append(s.unacknowledged, delivery{u, time.Now().Add(redeliveryDelay)})
	return u
}

// newSimulator serves the suppliers. GET /prices returns the true prices, and POST /pause also stops new updates.
func newSimulator() http.Handler {
	var (
		mu       sync.Mutex
		isPaused bool
		prices   [supplierCount]priceList
	)
	mux := http.NewServeMux()
	serveJSON := func(pattern string, getResponse func(*http.Request) any) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			mu.Lock()
			defer mu.Unlock()
			_ = json.NewEncoder(w).Encode(getResponse(r)) // the caller sees a truncated response
		})
	}
	for i := range prices {
		prices[i] = priceList{}
		s := supplier{prices: prices[i]}
		serveJSON(fmt.Sprintf("POST /updates/%d/{acknowledged}", i), func(r *http.Request) any { return s.takeUpdate(r.PathValue("acknowledged"), isPaused) })
	}
	serveJSON("GET /prices", func(*http.Request) any { return prices })
	serveJSON("POST /pause", func(*http.Request) any {
		isPaused = true
		return prices
	})
	return mux
}
