package control

import (
	"errors"
	"net/http"
	"strings"
	"testing"

	"github.com/doyen/doyen/gateway/client"
)

type memoryStore struct {
	Partition
	value []byte
}

func (s *memoryStore) Checkpoint() []byte { return s.value }

func (s *memoryStore) Save(value []byte) error {
	s.value = value
	return nil
}

func TestSaveRejectsSingleLineEnding(t *testing.T) {
	server, err := Serve(new(memoryStore))
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	if err := SaveCheckpoint(t.Context(), server.Socket, strings.NewReader("42\n")); err != nil {
		t.Fatal(err)
	}
	for _, value := range []string{"", "\n", "\r\n"} {
		if err := SaveCheckpoint(t.Context(), server.Socket, strings.NewReader(value)); !errors.Is(err, client.ErrInvalid) {
			t.Errorf("Save(%q) returned %v; expected ErrInvalid", value, err)
		}
		if _, err := sendRequest(t.Context(), server.Socket, http.MethodPut, checkpointPath, strings.NewReader(value)); err == nil {
			t.Errorf("PUT of %q succeeded; expected an error", value)
		}
	}
	if value, err := GetCheckpoint(t.Context(), server.Socket); string(value) != "42\n" {
		t.Errorf("Get returned %q, %v; expected the first checkpoint", value, err)
	}
}
