package control

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

const (
	loadPath      = "/load"
	heartbeatPath = "/heartbeat"

	// maxLoadBytes is above the length of any float64 in positional notation.
	maxLoadBytes = 512
)

// ParseLoad returns the valid load in text, which may have surrounding white space.
func ParseLoad(text string) (float64, error) {
	load, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	if errors.Is(err, strconv.ErrSyntax) { // A value out of range is infinite, which ValidateLoad reports.
		return 0, errs.New(pb.Code_INVALID, "the load %q is not a number; give one such as 120 or 0.35, with no unit or thousands separator", text)
	}
	return load, limits.ValidateLoad(load)
}

func registerReportRoutes(mux *http.ServeMux, partition Partition) {
	mux.HandleFunc("PUT "+loadPath, func(w http.ResponseWriter, r *http.Request) {
		text, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxLoadBytes))
		if err != nil {
			http.Error(w, "cannot read the load: "+err.Error(), http.StatusBadRequest)
			return
		}
		load, err := ParseLoad(string(text))
		if err == nil {
			err = partition.ReportLoad(load)
		}
		writeResult(w, err)
	})
	mux.HandleFunc("POST "+heartbeatPath, func(w http.ResponseWriter, _ *http.Request) { writeResult(w, partition.Heartbeat()) })
}

// ReportLoad sets the partition's load. It fails with client.ErrLost if ownership has ended.
func ReportLoad(ctx context.Context, socket string, load float64) error {
	_, err := sendRequest(ctx, socket, http.MethodPut, loadPath, strings.NewReader(strconv.FormatFloat(load, 'g', -1, 64)))
	return err
}

// SendHeartbeat restarts the partition's progress deadline. It fails with client.ErrLost if ownership has ended.
func SendHeartbeat(ctx context.Context, socket string) error {
	_, err := sendRequest(ctx, socket, http.MethodPost, heartbeatPath, nil)
	return err
}
