package supervise

import (
	"bytes"
	"os"
	"testing"
	"testing/synctest"
)

func TestWaitForTreesRequiresEndOfEveryTree(t *testing.T) {
	for _, c := range []struct {
		events        []int64
		trailingBytes int
		expected      bool
	}{
		{nil, 0, true},
		{[]int64{1, 2, -2, -1}, 0, true},
		{[]int64{-3, 1, -1}, 0, true}, // tree 3 was never launched
		{[]int64{1, 2, -1}, 0, false},
		{[]int64{1, 2, -1, -1}, 0, false}, // both the guardian and the wrapper ended tree 1
		{[]int64{1, -1}, 3, false},
	} {
		var pipe bytes.Buffer
		for _, event := range c.events {
			if err := writeTreeEvent(&pipe, event); err != nil {
				t.Fatal(err)
			}
		}
		pipe.Write(make([]byte, c.trailingBytes))
		if actual := waitForTrees(&pipe); actual != c.expected {
			t.Errorf("events %v and %d more bytes: got %v, expected %v", c.events, c.trailingBytes, actual, c.expected)
		}
	}
}

func TestWaitForWrapperExitRejectsRunningParent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if waitForWrapperExit(os.Getppid()) {
			t.Error("a running parent counted as exited")
		}
	})
}
