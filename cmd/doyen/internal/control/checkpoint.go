package control

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
	"github.com/doyen/doyen/proto/limits"
)

const checkpointPath = "/checkpoint"

// errEmpty rejects the empty value that an unset variable or a failed pipeline produces.
var errEmpty = errs.New(pb.Code_INVALID, "the checkpoint is empty, so nothing was saved; to erase it, use `doyen checkpoint clear` or DELETE /checkpoint")

// isEmpty reports whether value is empty or a single line ending, which `echo $unset` prints.
func isEmpty(value []byte) bool {
	return len(value) == 0 || string(value) == "\n" || string(value) == "\r\n"
}

func registerCheckpointRoutes(mux *http.ServeMux, partition Partition) {
	mux.HandleFunc("GET "+checkpointPath, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/octet-stream")
		_, _ = w.Write(partition.Checkpoint()) // Write fails only if the child has disconnected.
	})
	mux.HandleFunc("PUT "+checkpointPath, func(w http.ResponseWriter, r *http.Request) {
		value, err := io.ReadAll(http.MaxBytesReader(w, r.Body, limits.ValueBytes))
		if _, isTooLarge := errors.AsType[*http.MaxBytesError](err); isTooLarge {
			http.Error(w, "the checkpoint is above the limit of 4 KiB; store it elsewhere and save a reference", http.StatusRequestEntityTooLarge)
		} else if err != nil {
			writeResult(w, err)
		} else if isEmpty(value) {
			writeResult(w, errEmpty)
		} else {
			writeResult(w, partition.Save(value))
		}
	})
	mux.HandleFunc("DELETE "+checkpointPath, func(w http.ResponseWriter, _ *http.Request) { writeResult(w, partition.Save(nil)) })
}

// GetCheckpoint returns the checkpoint, which is empty if none was ever saved.
func GetCheckpoint(ctx context.Context, socket string) ([]byte, error) {
	return sendRequest(ctx, socket, http.MethodGet, checkpointPath, nil)
}

// SaveCheckpoint returns nil only after the authority has stored the checkpoint. It fails with client.ErrLost
// if ownership has ended, and client.ErrInvalid if value is empty.
func SaveCheckpoint(ctx context.Context, socket string, value io.Reader) error {
	body, err := io.ReadAll(io.LimitReader(value, limits.ValueBytes+1))
	if err != nil {
		return fmt.Errorf("cannot read the checkpoint: %w", err)
	}
	if isEmpty(body) {
		return errEmpty
	}
	_, err = sendRequest(ctx, socket, http.MethodPut, checkpointPath, bytes.NewReader(body))
	return err
}

// ClearCheckpoint erases the checkpoint. Like SaveCheckpoint, it waits for the authority.
func ClearCheckpoint(ctx context.Context, socket string) error {
	_, err := sendRequest(ctx, socket, http.MethodDelete, checkpointPath, nil)
	return err
}
