package retry

import (
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

func TestCallWithBackoffRepeatsOnlyRefusalsUntilTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for expected, maxCallCount := range map[error]int{nil: 1, io.EOF: 1, errs.New(pb.Code_OVERLOADED, "full"): 15} {
			callCount, startTime := 0, time.Now()
			err := CallWithBackoff(t.Context(), 10*time.Second, func() error { callCount++; return expected })
			if !errors.Is(err, expected) || callCount > maxCallCount || callCount < maxCallCount/3 || time.Since(startTime) > 10*time.Second {
				t.Errorf("got %v after %d calls in %v, expected %v after at most %d", err, callCount, time.Since(startTime), expected, maxCallCount)
			}
		}
	})
}
