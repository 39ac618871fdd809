package auth_test

import (
	"context"
	"crypto/tls"
	"net/url"
	"reflect"
	"testing"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/doyen/doyen/proto/auth"
)

func TestMayUseRestrictsOnlyClientsToPrefixes(t *testing.T) {
	limited := auth.Caller{Name: "app", Role: auth.Client, Prefixes: []string{"billing/", "jobs-"}}
	for _, c := range []struct {
		caller   auth.Caller
		name     string
		expected bool
	}{
		{limited, "billing/run", true},
		{limited, "jobs-1#7", true},
		{limited, "billing", false},
		{limited, "Billing/run", false},
		{limited, "x/billing/run", false},
		{limited, "", false},
		{auth.Caller{Name: "app", Role: auth.Client}, "anything", true},
		{auth.Caller{Name: "ops", Role: auth.Admin}, "anything", true},
		{auth.Caller{}, "anything", true},
		{auth.Caller{Name: "no role"}, "anything", false},
	} {
		if got := c.caller.MayUse(c.name); got != c.expected {
			t.Errorf("%+v may use %q: got %v", c.caller, c.name, got)
		}
	}
}

func TestFromContextReturnsAnonymousOnlyForPlaintext(t *testing.T) {
	for _, ctx := range []context.Context{t.Context(), peer.NewContext(t.Context(), &peer.Peer{})} {
		if caller := auth.FromContext(ctx); !caller.IsAnonymous() || !caller.HasRole(auth.Core) {
			t.Errorf("a plaintext peer is %+v", caller)
		}
	}
	roleless := newPlainTLSConfig(t, newExternalIssuer(t).writeCredentials(t, "")).Certificates[0].Leaf
	var rolelessState tls.ConnectionState
	rolelessState.PeerCertificates = append(rolelessState.PeerCertificates, roleless)
	for _, state := range []tls.ConnectionState{{}, rolelessState} {
		caller := auth.FromContext(peer.NewContext(t.Context(), &peer.Peer{AuthInfo: credentials.TLSInfo{State: state}}))
		if caller.IsAnonymous() || caller.HasRole(auth.AllRoles...) || caller.MayUse("x") {
			t.Errorf("an unidentified TLS peer has rights: %+v", caller)
		}
	}
}

func FuzzURIRoundTrip(f *testing.F) {
	f.Add("doyen://prod/client/app?prefix=a%2Fb&prefix=%C3%A9+%26")
	f.Add("doyen://prod/CORE/ns/c1")
	f.Add("doyen://prod/client/?prefix=")
	f.Fuzz(func(t *testing.T, text string) {
		uri, err := url.Parse(text)
		if err != nil {
			return
		}
		caller, err := auth.ParseURI(uri)
		if err != nil {
			return
		}
		uri, err = url.Parse(caller.URI().String())
		requireNoError(t, err)
		reparsed, err := auth.ParseURI(uri)
		if err != nil || caller.IsAnonymous() || !reflect.DeepEqual(caller, reparsed) {
			t.Fatalf("%q gave %+v, then %+v, %v", text, caller, reparsed, err)
		}
	})
}
