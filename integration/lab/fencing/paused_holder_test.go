//go:build system

package fencing

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/procs"
)

func dialClient(t *testing.T, cluster *procs.Cluster, name string) *client.Client {
	c, err := client.Dial(t.Context(), client.Config{Gateways: []string{cluster.Edges[0].Addr}, Name: name, Timeout: procs.WaitTimeout})
	requireNoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

func TestSystemPausedHolderCorruptsOnlyUnguardedStore(t *testing.T) {
	cluster := procs.Start(t, procs.Options{Cores: 1, Edges: 1})
	executable, err := os.Executable()
	requireNoError(t, err)
	for kind, driver := range storeDrivers {
		for guarded, label := range map[bool]string{true: "guarded", false: "unguarded"} {
			t.Run(kind+" "+label, func(t *testing.T) {
				t.Parallel()
				ctx, cancel := context.WithTimeout(t.Context(), 2*procs.WaitTimeout)
				defer cancel()
				lock := t.Name()
				addr, readLines := driver.start(t, guarded)
				holder := procs.Host{}.Start(t, executable, holderArg, cluster.Edges[0].Addr, lock, kind, addr, fmt.Sprint(guarded))
				holder.WaitForOutput("about to write")
				holder.Pause()

				// The paused holder does not release, so Lock blocks until its TTL expires.
				lease, err := dialClient(t, cluster, "successor").Lock(ctx, lock)
				requireNoError(t, err)
				w, err := driver.dial(addr, guarded)
				requireNoError(t, err)
				defer w.conn.Close()
				requireNoError(t, w.write(ctx, lease.Token(), "successor", func() {}))
				before := readLines()
				if !slices.Equal(slices.Compact(slices.Clone(before)), []string{"holder", "successor"}) {
					t.Fatalf("while the holder is paused, the store has %q, expected holder and then successor", before)
				}

				holder.Resume()
				if code, expected := holder.Wait(), fmt.Sprintf("refused: %v, valid: false", guarded); code != 0 || !strings.Contains(holder.Stdout(), expected) {
					t.Fatalf("the holder exited with status %d, expected 0 and output %q", code, expected)
				}
				if after := readLines(); guarded && !slices.Equal(after, before) || !guarded && !slices.Contains(after, "stale") {
					t.Fatalf("the store had %q before the holder resumed and %q after", before, after)
				}
			})
		}
	}
}
