package control

import (
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/doyen/doyen/gateway/client"
)

// lostPartition records loads, and refuses heartbeats.
type lostPartition struct {
	Partition
	load atomic.Value
}

func (p *lostPartition) ReportLoad(load float64) error {
	p.load.Store(load)
	return nil
}

func (*lostPartition) Heartbeat() error { return client.ErrStalled }

func TestReportRoutesValidateLoadAndReportLoss(t *testing.T) {
	partition := new(lostPartition)
	server, err := Serve(partition)
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	if err := ReportLoad(t.Context(), server.Socket, 0.35); err != nil {
		t.Fatal(err)
	}
	for _, body := range []string{"", "-1", "NaN", "12 rps", strings.Repeat("1", maxLoadBytes+1)} {
		if _, err := sendRequest(t.Context(), server.Socket, http.MethodPut, loadPath, strings.NewReader(body)); err == nil {
			t.Errorf("PUT of %q succeeded; expected an error", body)
		}
	}
	if load := partition.load.Load(); load != 0.35 {
		t.Errorf("the load is %v, expected 0.35", load)
	}
	if err := SendHeartbeat(t.Context(), server.Socket); !errors.Is(err, client.ErrLost) {
		t.Errorf("SendHeartbeat returned %v, expected ErrLost", err)
	}
}
