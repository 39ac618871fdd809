// Outbox relays rows from one PostgreSQL table to another, exactly once and in order for each key. Any
// number of instances share the shards, and any of them may be killed or paused.
//
//	psql "$URL" -f schema.sql
//	go run . -database "$URL"
//
// It is a separate module, so that Doyen depends on no database driver.
package main

import (
	"context"
	"database/sql"
	"flag"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/fence"
)

func main() {
	var cfg client.Config
	database := flag.String("database", "", "PostgreSQL URL")
	gateways := flag.String("gateway", client.DefaultGateway, "gateway addresses, separated by commas")
	idleLimit := flag.Duration("idle", fence.DefaultIdleLimit, "how long a relay that is paused in a transaction blocks its successor")
	flag.StringVar(&cfg.Name, "name", "", "this worker's name")
	flag.DurationVar(&cfg.TTL, "ttl", 5*time.Second, "how long an unresponsive relay keeps its shards")
	flag.Parse()
	if *database == "" {
		log.Fatal("there is no database; give -database a PostgreSQL URL")
	}
	cfg.Gateways = strings.Split(*gateways, ",")
	if err := run(cfg, *database, *idleLimit); err != nil {
		log.Fatal(err)
	}
}

func run(cfg client.Config, database string, idleLimit time.Duration) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	db, err := sql.Open("pgx", database)
	if err != nil {
		return err
	}
	defer db.Close()
	db.SetMaxIdleConns(shardCount)
	guard := fence.Postgres(db, idleLimit)
	if err := guard.CreateTable(ctx); err != nil {
		return err
	}
	c, err := client.Dial(ctx, cfg)
	if err != nil {
		return err
	}
	defer c.Close()
	return runRelay(ctx, c, guard)
}
