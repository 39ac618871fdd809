package httpapi

import (
	"encoding/json"
	"io"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

func TestStreamFailureEndsWithDocumentedErrorFormat(t *testing.T) {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	conn := newLocalConn(&handlers)
	registerMethod(conn, pb.Gateway_WatchLock_FullMethodName, method{stream: func(_ any, stream grpc.ServerStream) error {
		if err := stream.SendMsg(new(pb.WatchLockResponse)); err != nil {
			return err
		}
		return errs.New(pb.Code_NOT_FOUND, "there is no %q", "job")
	}})
	server := httptest.NewServer(newAPIHandler(conn, nil))
	defer server.Close()
	response, err := server.Client().Get(server.URL + "/v1/locks/watch?name=job")
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body) // A truncated body fails the assertion below.
	_, lastLine, _ := strings.Cut(string(body), "\n")
	var line struct {
		Error struct{ Code, Message string }
	}
	if err := json.Unmarshal([]byte(lastLine), &line); err != nil || line.Error.Code != "NOT_FOUND" || line.Error.Message != `there is no "job"` {
		t.Errorf("got body %s and error %v, expected a last line with code NOT_FOUND and the handler's message", body, err)
	}
}
