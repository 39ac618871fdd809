package fence

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
)

func listNamedTokens(epoch uint64) (tokens []Token) {
	for _, name := range []string{"acme", "42", "042", "4815162342", "a b/c?d%e+f", `"{x}",;`, "é世\u00a0界", strings.Repeat("n", 256)} {
		tokens = append(tokens, Token{Resource: strings.Repeat("g", 256) + "#" + name, Epoch: epoch, GroupEpoch: 10, Named: true})
	}
	return tokens
}

func TestNamedTokensCrossHTTPAndGRPCUnchanged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		received := make(chan Token, 1)
		recordToken := func(ctx context.Context) error {
			token, _ := FromContext(ctx)
			received <- token
			return nil
		}
		grpcClient := testService{unary: recordToken}.startServer(t, newMemoryListener(), buildGuardOptions(new(Guard)))
		server := httptest.NewTestServer(t, new(Guard).Middleware(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { _ = recordToken(r.Context()) })))
		transport := Transport{Base: server.Client().Transport}
		callHTTP := func(ctx context.Context) error {
			response, err := transport.RoundTrip(httptest.NewRequestWithContext(ctx, http.MethodPut, server.URL, nil))
			requireNoError(t, err)
			defer response.Body.Close()
			return ResponseError(response)
		}
		for _, call := range []func(context.Context) error{callHTTP, func(ctx context.Context) error { return callUnary(ctx, grpcClient) }} {
			for i, token := range listNamedTokens(0) {
				token.Epoch = uint64(100 - i) // names that shared an entry would fence each other
				requireNoError(t, call(NewContext(t.Context(), token)))
				if actual := <-received; actual != token {
					t.Errorf("the handler got %v, expected %v", actual, token)
				}
				token.Epoch--
				expectStale(t, call(NewContext(t.Context(), token)), token, token.Epoch+1)
			}
		}
	})
}

func TestGuardWithStorePrunesRemovedNamesAndKeepsThemFenced(t *testing.T) {
	g := Guard{MaxResources: 4, Store: newMemoryStore()}
	newToken := func(tenant, epoch uint64) Token {
		return Token{Resource: fmt.Sprint("g#", tenant), Epoch: epoch, GroupEpoch: 5, Named: true}
	}
	requireNoError(t, g.Do(t.Context(), newToken(0, 10), func() error { // a write in progress keeps its entry
		for tenant := uint64(1); tenant < 50; tenant++ {
			requireNoError(t, g.Do(t.Context(), newToken(tenant, 10+tenant), noopWrite))
		}
		if g.partitions["g#0"] == nil || len(g.partitions) > 4 || len(g.groups["g#"].partitions) != len(g.partitions) {
			t.Errorf("the guard has the entries %v, expected at most 4 with g#0", g.partitions)
		}
		return nil
	}))
	expectStale(t, g.Do(t.Context(), newToken(1, 10), noopWrite), newToken(1, 10), 11)
	requireNoError(t, g.Do(t.Context(), newToken(1, 11), noopWrite))
}
