// Twosites keeps suppliers' prices fresh at two sites, also while the link between them is down, and
// reconciles them when it returns. Each site runs an edge and this worker; no core is needed.
//
//	go run . -simulate 127.0.0.1:8000
//	go run . -gateway 127.0.0.1:7420 -site warehouse -suppliers http://127.0.0.1:8000
//
// A worker prints a supplier's prices as a JSON line when it starts on them, and when they change.
package main

import (
	"context"
	"flag"
	"log"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/doyen/doyen/gateway/client"
)

func main() {
	simulate := flag.String("simulate", "", "serve simulated suppliers on this address, instead of working")
	gateway := flag.String("gateway", "127.0.0.1:7420", "this site's edge")
	site := flag.String("site", "warehouse", "this site's name")
	suppliers := flag.String("suppliers", "http://127.0.0.1:8000", "the suppliers' URL")
	ttl := flag.Duration("ttl", 5*time.Second, "the session's TTL; use 20s if the edges have --profile wan")
	flag.Parse()
	if *simulate != "" {
		server := http.Server{Addr: *simulate, Handler: newSimulator(), ReadHeaderTimeout: time.Second}
		log.Fatal(server.ListenAndServe())
	}
	if err := run(*gateway, *site, *suppliers, *ttl); err != nil {
		log.Fatal(err)
	}
}

func run(gateway, site, suppliersURL string, ttl time.Duration) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	c, err := client.New(client.Config{Gateways: []string{gateway}, Name: site, TTL: ttl})
	if err != nil {
		return err
	}
	defer c.Close()
	p := poller{http: &http.Client{Timeout: time.Second}, suppliersURL: suppliersURL, output: log.New(os.Stdout, "", 0)}
	return p.pollSuppliers(ctx, c, site)
}
