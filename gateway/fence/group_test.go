package fence

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"
)

func TestGroupEpochFencesEarlierLayoutOverEachTransport(t *testing.T) {
	server := httptest.NewServer(new(Guard).Middleware(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})))
	defer server.Close()
	client := testService{unary: func(context.Context) error { return nil }}.startServer(t, newMemoryListener(), buildGuardOptions(new(Guard)))
	var g Guard
	for name, write := range map[string]func(Token) error{
		"memory": func(token Token) error { return g.Do(t.Context(), token, noopWrite) },
		"HTTP":   func(token Token) error { return sendPut(t.Context(), server, token, nil) },
		"gRPC":   func(token Token) error { return callUnary(NewContext(t.Context(), token), client) },
	} {
		t.Run(name, func(t *testing.T) {
			requireNoError(t, write(Token{Resource: "g#0", Epoch: 11, GroupEpoch: 10}))
			requireNoError(t, write(Token{Resource: "g#1", Epoch: 22, GroupEpoch: 20}))
			for _, stale := range []Token{{Resource: "g#0", Epoch: 11, GroupEpoch: 10}, {Resource: "g#0", Epoch: 12}, {Resource: "g#9", Epoch: 19, GroupEpoch: 10}} {
				expectStale(t, write(stale), stale, 20)
			}
			for _, live := range []Token{{Resource: "g#0", Epoch: 21, GroupEpoch: 20}, {Resource: "g#2", Epoch: 21}, {Resource: "g#1", Epoch: 22, GroupEpoch: 20}, {Resource: "g", Epoch: 1}, {Resource: "g2#0", Epoch: 2, GroupEpoch: 1}} {
				requireNoError(t, write(live))
			}
		})
	}
}

func TestGroupEpochWaitsOnlyForWritesOfEarlierLayout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Guard
		start := time.Now()
		startWrite := func(token Token, duration time.Duration) <-chan time.Duration {
			admitted := make(chan time.Duration, 1)
			go func() {
				if err := g.Do(t.Context(), token, func() error { admitted <- time.Since(start); time.Sleep(duration); return nil }); err != nil {
					t.Error(err)
				}
			}()
			synctest.Wait()
			return admitted
		}
		startWrite(Token{Resource: "g#0", Epoch: 11, GroupEpoch: 10}, time.Minute)
		startWrite(Token{Resource: "g#1", Epoch: 12}, 2*time.Minute)
		startWrite(Token{Resource: "g#4", Epoch: 24}, time.Hour) // A token of the current partition layout, with GroupEpoch 0.
		first, second := startWrite(Token{Resource: "g#2", Epoch: 22, GroupEpoch: 20}, time.Hour), startWrite(Token{Resource: "g#3", Epoch: 23, GroupEpoch: 20}, time.Hour)
		if a, b := <-first, <-second; a != 2*time.Minute || b != 2*time.Minute {
			t.Errorf("the new owners were admitted after %s and %s, expected 2m", a, b)
		}
		time.Sleep(time.Hour)
	})
}

func TestGroupEpochEndsStreamOfEarlierLayout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := testService{unary: func(context.Context) error { return nil }, stream: receiveUntilError}.startServer(t, newMemoryListener(), buildGuardOptions(new(Guard)))
		old := Token{Resource: "g#0", Epoch: 11, GroupEpoch: 10}
		stream, err := client.FullDuplexCall(NewContext(t.Context(), old))
		requireNoError(t, err)
		synctest.Wait()
		requireNoError(t, callUnary(NewContext(t.Context(), Token{Resource: "g#1", Epoch: 21, GroupEpoch: 20}), client))
		_, err = stream.Recv()
		expectStale(t, err, old, 20)
	})
}

func TestDecodeGroupEpoch(t *testing.T) {
	for _, c := range []struct {
		values   []string
		expected error
	}{{nil, nil}, {[]string{""}, nil}, {[]string{"0"}, nil}, {[]string{"x"}, ErrInvalidToken}, {[]string{"6"}, ErrInvalidToken}, {[]string{"1", "1"}, ErrInvalidToken}} {
		if _, err := decodeToken([]string{"g#0"}, []string{"5"}, c.values); !errors.Is(err, c.expected) {
			t.Errorf("%q: got %v, expected %v", c.values, err, c.expected)
		}
	}
}
