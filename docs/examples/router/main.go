// Router counts hits on keys, in the memory of the instance that owns each key. Every instance embeds
// an edge, so it needs no other server, and any instance accepts any request.
//
//	go run . -name a -http 127.0.0.1:8001 -gossip 127.0.0.1:7001
//	go run . -name b -http 127.0.0.1:8002 -join 127.0.0.1:7001
//	curl -X POST 127.0.0.1:8002/hits/apple
//
// A planned move, such as in a rolling deploy with a new -revision, fails no request and keeps every
// count. The group is tolerant: during a network partition each side counts independently. A crash
// loses the instance's counts.
package main

import (
	"context"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/doyen/doyen/edge"
)

func main() {
	var cfg edge.Config
	addr := flag.String("http", "127.0.0.1:8001", "the HTTP listen address, which the other instances must reach")
	join := flag.String("join", "", "other instances' gossip addresses, separated by commas")
	revision := flag.String("revision", "", "this build's revision; a stopping instance's partitions go to the newest")
	flag.StringVar(&cfg.Name, "name", "", "this instance's name")
	flag.StringVar(&cfg.Gossip, "gossip", "", "the gossip listen address")
	flag.Parse()
	cfg.Join = strings.Split(*join, ",")
	if err := run(cfg, *addr, *revision); err != nil {
		log.Fatal(err)
	}
}

func run(cfg edge.Config, addr, revision string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	defer listener.Close()
	node, err := edge.Start(ctx, cfg)
	if err != nil {
		return err
	}
	defer node.Close()
	return serve(ctx, node, listener, &http.Transport{MaxIdleConnsPerHost: 256, IdleConnTimeout: time.Minute}, revision)
}
