//go:build linux

package main

import (
	"context"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"
)

func TestCopyWithDelayNeverDeliversEarly(t *testing.T) {
	const delay = 40 * time.Millisecond
	for name, test := range map[string]struct {
		cancelAfter time.Duration
		expected    string
	}{
		"cancelled before the delay": {delay / 2, ""},
		"cancelled after the delay":  {2 * delay, "reply"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), test.cancelAfter)
				defer cancel()
				sender, source := net.Pipe()
				destination, receiver := net.Pipe()
				go func() {
					copyWithDelay(ctx, cancel, destination, source, delay)
					destination.Close()
				}()
				go func() {
					_, _ = io.WriteString(sender, "reply")
					time.Sleep(4 * delay)
					sender.Close()
				}()
				if received, err := io.ReadAll(receiver); err != nil || string(received) != test.expected {
					t.Fatalf("received %q with error %v, expected %q", received, err, test.expected)
				}
			})
		})
	}
}
