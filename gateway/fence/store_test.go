package fence

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

type epochStoreFunc func(context.Context, Token) error

func (f epochStoreFunc) Advance(ctx context.Context, token Token) error { return f(ctx, token) }

// newMemoryStore returns an EpochStore that outlives the guards that use it.
func newMemoryStore() EpochStore {
	var epochs Guard
	return epochStoreFunc(func(ctx context.Context, token Token) error { return epochs.Do(ctx, token, noopWrite) })
}

func TestGRPCWithStoreRefusesStaleEpochAfterRestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newMemoryStore()
		callNewServer := func(token Token) error {
			client := testService{unary: func(context.Context) error { return nil }}.startServer(t, newMemoryListener(), buildGuardOptions(&Guard{Store: store}))
			return callUnary(NewContext(t.Context(), token), client)
		}
		requireNoError(t, callNewServer(Token{Resource: "a", Epoch: 2}))
		expectStale(t, callNewServer(Token{Resource: "a", Epoch: 1}), Token{Resource: "a", Epoch: 1}, 2)
	})
}

func TestStoreFailureRefusesWriteAndFreesResource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := Guard{Store: epochStoreFunc(func(context.Context, Token) error { return errors.New("connection refused") })}
		client := testService{unary: func(context.Context) error { return errors.New("the handler ran") }}.startServer(t, newMemoryListener(), buildGuardOptions(&g))
		if err := callUnary(NewContext(t.Context(), Token{Resource: "a", Epoch: 1}), client); status.Code(err) != codes.Unavailable {
			t.Errorf("gRPC got %v", err)
		}
		request, response := httptest.NewRequest(http.MethodPut, "/", nil), httptest.NewRecorder()
		request.Header = http.Header{ResourceHeader: {"a"}, EpochHeader: {"2"}}
		g.Middleware(http.NotFoundHandler()).ServeHTTP(response, request)
		if response.Code != http.StatusServiceUnavailable {
			t.Errorf("HTTP got %d", response.Code)
		}
	})
}

func TestPruningWithStoreSetsNoFloor(t *testing.T) {
	g := Guard{MaxResources: 4, Store: newMemoryStore()}
	for epoch := uint64(10); epoch < 100; epoch++ {
		requireNoError(t, g.Do(t.Context(), Token{Resource: fmt.Sprint("order-", epoch), Epoch: epoch}, noopWrite))
	}
	requireNoError(t, g.Do(t.Context(), Token{Resource: "order-10", Epoch: 10}, noopWrite))
	expectStale(t, g.Do(t.Context(), Token{Resource: "order-11", Epoch: 9}, noopWrite), Token{Resource: "order-11", Epoch: 9}, 11)
}
