package edge

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"

	"github.com/doyen/doyen/proto/transport"
)

// listenHTTP opens the HTTP listener, or returns nil if cfg.HTTP is empty. A listener on a wildcard
// address is advertised at the gateway's host unless cfg.AdvertiseHTTP is set.
func (n *Node) listenHTTP(cfg Config, endpoint transport.Endpoint, gateway net.Addr) (net.Listener, error) {
	if strings.TrimSpace(cfg.HTTP) == "" {
		if cfg.AdvertiseHTTP != "" {
			return nil, errors.New("--advertise-http is given without --http; give both or neither")
		}
		return nil, nil
	}
	public, err := transport.GetAdvertisedAddress(gateway, cfg.AdvertiseListen)
	if err != nil {
		return nil, err
	}
	listener, err := endpoint.Listen(cfg.HTTP)
	if err != nil {
		return nil, fmt.Errorf("--http: %w", err)
	}
	if n.httpAddr, err = transport.GetAdvertisedAddress(listener.Addr(), cfg.AdvertiseHTTP); err != nil && cfg.AdvertiseHTTP == "" {
		host, _, _ := net.SplitHostPort(public) // GetAdvertisedAddress has validated public.
		n.httpAddr, err = transport.GetAdvertisedAddress(listener.Addr(), host)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("--advertise-http: %w", err), listener.Close())
	}
	return listener, nil
}

// listenSocket opens the Unix socket at path, or returns nil if path is empty.
func listenSocket(ctx context.Context, path string) (net.Listener, error) {
	if path = strings.TrimSpace(path); path == "" {
		return nil, nil
	}
	listener, err := transport.ListenSocket(ctx, path)
	if err != nil {
		return nil, fmt.Errorf("--socket: %w", err)
	}
	return listener, nil
}

// closeListeners closes each listener that is not nil.
func closeListeners(listeners ...net.Listener) (err error) {
	for _, listener := range listeners {
		if listener != nil {
			err = errors.Join(err, listener.Close())
		}
	}
	return err
}

func (n *Node) serveGRPC(logger *slog.Logger, listener net.Listener) {
	n.tasks.Go(func() {
		if err := n.server.Serve(listener); err != nil && n.ctx.Err() == nil {
			logger.Error("the gateway has stopped listening", "address", listener.Addr(), "cause", err)
		}
	})
}
