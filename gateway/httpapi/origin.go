package httpapi

import (
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	pb "github.com/doyen/doyen/proto/doyen/v1"
	"github.com/doyen/doyen/proto/errs"
)

// restrictOrigin rejects cross-origin requests and, without TLS, a Host that is not in addrs.
// With TLS it stores the connection state in the request's context, for auth.FromContext.
func restrictOrigin(next http.Handler, addrs []string) http.Handler {
	protection := http.NewCrossOriginProtection()
	allowedHosts := []string{"localhost"}
	for _, addr := range addrs {
		allowedHosts = append(allowedHosts, parseHost(addr))
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Content-Type-Options", "nosniff")
		if r.TLS != nil {
			connPeer, _ := peer.FromContext(r.Context()) // set by Serve
			r = r.WithContext(peer.NewContext(r.Context(), &peer.Peer{Addr: connPeer.Addr, LocalAddr: connPeer.LocalAddr, AuthInfo: credentials.TLSInfo{State: *r.TLS}}))
		} else if host := parseHost(r.Host); !isIP(host) && !slices.Contains(allowedHosts, host) {
			// This prevents DNS rebinding, in which another site resolves its own name to this machine.
			writeError(w, http.StatusForbidden, errs.New(pb.Code_DENIED, "this edge does not answer to the host %q without TLS; use its IP address, or give it that name with --advertise-http", host))
			return
		}
		if protection.Check(r) != nil {
			writeError(w, http.StatusForbidden, errs.New(pb.Code_DENIED, "the request comes from a web page on another origin; call from a program instead"))
			return
		}
		next.ServeHTTP(w, r)
	})
}

func parseHost(addr string) string { return strings.ToLower((&url.URL{Host: addr}).Hostname()) }

func isIP(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil
}
