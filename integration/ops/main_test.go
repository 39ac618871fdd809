//go:build system

package ops

import (
	"flag"
	"runtime"
	"strconv"
	"testing"
)

// TestMain raises the default of -parallel to at least 4, because the procedures are not CPU-bound.
// An explicit flag overrides it.
func TestMain(m *testing.M) {
	if err := flag.Set("test.parallel", strconv.Itoa(max(4, runtime.GOMAXPROCS(0)))); err != nil {
		panic(err)
	}
	m.Run()
}
