package simnet

import (
	"errors"
	"syscall"
	"testing"
	"testing/synctest"
)

func TestPausedHostObservesResetOnlyAfterResume(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := New(1)
		if _, err := n.Host("10.0.0.2").Listen("10.0.0.2:80"); err != nil {
			t.Fatal(err)
		}
		host := n.Host("10.0.0.1")
		conn, err := host.Dial(t.Context(), "10.0.0.2:80")
		if err != nil {
			t.Fatal(err)
		}
		host.Pause()
		n.ResetConns("10.0.0.1", "10.0.0.2")
		_, paused := conn.Write([]byte("x"))
		host.Resume()
		if _, resumed := conn.Write([]byte("x")); paused != nil || !errors.Is(resumed, syscall.ECONNRESET) {
			t.Errorf("Write returned %v during the pause, and %v after it", paused, resumed)
		}
	})
}
