// Command oldsdk is an application that is compiled against the previous release's SDK.
//
//	oldsdk load NAME              hold leases and make calls until killed; exit 1 if a lease ends
//	oldsdk checkpoint GROUP TEXT  print the checkpoint of GROUP#0, and replace it with TEXT
//	oldsdk fill                   write enough log for the cores to take a snapshot
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/doyen/doyen/gateway/client"
)

func main() {
	sdk, err := client.New(client.Config{Gateways: strings.Split(os.Getenv("DOYEN_GATEWAY"), ","), Certs: os.Getenv("DOYEN_CERTS")})
	exitOnError(err)
	switch args := os.Args[2:]; os.Args[1] {
	case "load":
		runLoad(sdk, args[0])
	case "checkpoint":
		swapCheckpoint(sdk, args[0], args[1])
	case "fill":
		fillLog(sdk)
	}
	exitOnError(sdk.Close())
}

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// runLoad prints one line for each grant, save, lock cycle and watch event.
func runLoad(sdk *client.Client, name string) {
	ctx := context.Background()
	held, err := sdk.Lock(ctx, name+"-held")
	exitOnError(err)
	go func() {
		exitOnError(sdk.Work(ctx, client.Group{Name: name, Partitions: 4}, func(ctx context.Context, p *client.Partition) error {
			fmt.Println("granted", p.Resource(), p.Epoch())
			for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
				if p.Save([]byte(time.Now().String())) == nil {
					fmt.Println("saved")
				}
			}
			log.Fatalf("the lease on %s ended: %v", p.Resource(), context.Cause(ctx))
			return nil
		}))
	}()
	go func() {
		for event, err := range sdk.WatchLock(ctx, name+"-cycled") {
			if err == nil && !event.Stale {
				fmt.Println("watched")
			}
		}
	}()
	var lastEpoch uint64
	for ; held.Valid(); time.Sleep(20 * time.Millisecond) {
		lease, err := sdk.Lock(ctx, name+"-cycled")
		if err != nil {
			log.Print(err)
			continue
		}
		if lease.Epoch() <= lastEpoch {
			log.Fatalf("epoch %d follows epoch %d", lease.Epoch(), lastEpoch)
		}
		lastEpoch = lease.Epoch()
		if lease.Release(ctx) == nil {
			fmt.Println("cycled")
		}
	}
	log.Fatalf("the lease on %s ended", held.Resource())
}

func swapCheckpoint(sdk *client.Client, group, text string) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	exitOnError(sdk.Work(ctx, client.Group{Name: group, Partitions: 1}, func(_ context.Context, p *client.Partition) error {
		fmt.Printf("%s", p.Checkpoint())
		exitOnError(p.Save([]byte(text)))
		cancel()
		return nil
	}))
}

// fillLog saves 20 MiB of checkpoints; a core takes a snapshot after 16 MiB.
func fillLog(sdk *client.Client) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var saveCount atomic.Int64
	exitOnError(sdk.Work(ctx, client.Group{Name: "filler", Partitions: 32}, func(_ context.Context, p *client.Partition) error {
		for saveCount.Add(1) <= 5<<10 {
			exitOnError(p.Save(make([]byte, 4<<10)))
		}
		cancel()
		return nil
	}))
}
