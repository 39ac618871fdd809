// Poller follows a feed for each of many tenants, and spreads the tenants over its instances by how busy
// they are. Here a feed is the file TENANT.log in a shared directory, and an event is a line. With a
// cluster on 127.0.0.1:7420:
//
//	mkdir feeds; echo signup >> feeds/acme.log
//	go run . -name a -feeds feeds
//	go run . -name b -feeds feeds
//	doyen owners tenants
//
// Each event is delivered at least once, and exactly once unless an instance fails.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/fence"
)

func main() {
	name := flag.String("name", "", "this instance's name")
	gateway := flag.String("gateway", client.DefaultGateway, "an edge's address")
	directory := flag.String("feeds", "feeds", "the directory of TENANT.log files")
	flag.Parse()
	if err := run(client.Config{Name: *name, Gateways: []string{*gateway}}, *directory); err != nil {
		log.Fatal(err)
	}
}

func run(cfg client.Config, directory string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	c, err := client.Dial(ctx, cfg)
	if err != nil {
		return err
	}
	defer c.Close()
	printEvents := func(_ context.Context, token fence.Token, events []string) error {
		for _, event := range events {
			fmt.Printf("%s\t%d\t%s\n", token.Resource, token.Epoch, event)
		}
		return nil
	}
	return poller{client: c, feeds: feedDirectory(directory), deliverEvents: printEvents}.run(ctx)
}
