// Package routing sends gRPC calls and HTTP requests to the owner of a key, in fenced and tolerant
// groups, and checks at the owner that it holds the key's partition.
//
// A Sender retries a call only if it certainly did not run: the key had no owner, no connection
// could be made, or a Receiver refused it. A Receiver delays a partition's release until its
// requests in flight have finished. A planned move therefore fails no call, and runs none twice.
package routing

import (
	"context"
	"errors"
	"net/url"
)

// The fields of a routed call, as HTTP headers or gRPC metadata.
const (
	// keyField carries the key, percent-encoded.
	keyField = "doyen-key"
	// callField carries a random id that a refusal repeats. A Receiver hides it from the handler, so
	// a refusal that a handler passes on from a nested call cannot be mistaken for a refusal of this call.
	callField = "doyen-call"
	// refusalField repeats the call's id in a refusal.
	refusalField = "doyen-refused"
)

var (
	errNoOutgoingKey = errors.New("routing: the call's context has no key; use routing.WithKey")
	errInvalidKey    = errors.New("routing: expected exactly one percent-encoded " + keyField + " header; send the call through a routing.Sender")
)

type outgoingKey struct{}

// WithKey returns a context whose calls go to the owner of key. In a named group, key is the
// partition's name.
func WithKey(ctx context.Context, key string) context.Context {
	return context.WithValue(ctx, outgoingKey{}, key)
}

func getOutgoingKey(ctx context.Context) (key string, isSet bool) {
	key, isSet = ctx.Value(outgoingKey{}).(string)
	return key, isSet
}

func encodeKey(key string) string { return url.PathEscape(key) }

// decodeKey returns the key in the values of keyField.
func decodeKey(values []string) (string, error) {
	if len(values) != 1 {
		return "", errInvalidKey
	}
	key, err := url.PathUnescape(values[0])
	if err != nil {
		return "", errInvalidKey
	}
	return key, nil
}
