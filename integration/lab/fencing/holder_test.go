//go:build system

package fencing

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"testing"
	"time"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/fence"
)

const (
	holderArg = "run-holder"
	holderTTL = 2 * time.Second
)

// TestMain runs the test binary as the lock holder when given holderArg, so that a test can send it
// SIGSTOP.
func TestMain(m *testing.M) {
	if len(os.Args) != 7 || os.Args[1] != holderArg {
		os.Exit(m.Run())
	}
	gateway, lockName, kind, addr, guarded := os.Args[2], os.Args[3], os.Args[4], os.Args[5], os.Args[6] == "true"
	if err := runHolder(gateway, lockName, kind, addr, guarded); err != nil {
		log.Fatal(err)
	}
}

// runHolder writes under a lease, checks that the lease is valid, and writes again. The test pauses
// the holder between the check and the second write, where no client-side check can detect the
// pause.
func runHolder(gateway, lockName, kind, addr string, guarded bool) error {
	ctx := context.Background()
	resumed := make(chan os.Signal, 1)
	signal.Notify(resumed, syscall.SIGCONT)
	c, err := client.Dial(ctx, client.Config{Gateways: []string{gateway}, Name: "holder", TTL: holderTTL, Timeout: time.Minute})
	if err != nil {
		return err
	}
	defer c.Close()
	w, err := storeDrivers[kind].dial(addr, guarded)
	if err != nil {
		return err
	}
	defer w.conn.Close()

	var lease *client.Lease
	for lease == nil || !lease.Valid() { // The lease may expire on an overloaded machine.
		lease, err = c.Lock(ctx, lockName)
		if err != nil {
			return err
		}
		if err := w.write(ctx, lease.Token(), "holder", func() {}); err != nil {
			return err
		}
	}
	paused := false
	waitForResume := func() {
		paused = true
		fmt.Println("about to write")
		<-resumed
	}
	if !storeDrivers[kind].pausesInTransaction {
		waitForResume()
		waitForResume = func() {}
	}
	err = w.write(ctx, lease.Token(), "stale", waitForResume)
	if err != nil && paused && storeDrivers[kind].pausesInTransaction {
		fmt.Println("the commit failed:", err)
		err = w.write(ctx, lease.Token(), "stale", func() {})
	}
	if err != nil && !errors.Is(err, fence.ErrStale) {
		return err
	}
	fmt.Printf("refused: %v, valid: %v\n", err != nil, lease.Valid())
	return nil
}
