package edge

import (
	"testing"

	"github.com/doyen/doyen/integration/simnet"
	"github.com/doyen/doyen/proto/transport"
)

func TestBusyTimeIsMeasuredOnlyOnSystemHost(t *testing.T) {
	if busyTime := selectBusyTimeReader(transport.System{})(); busyTime <= 0 {
		t.Errorf("the busy time of a running process is %v", busyTime)
	}
	if selectBusyTimeReader(simnet.New(1).Host("10.0.0.1")) != nil {
		t.Error("a simulated host has a busy time reader")
	}
}
