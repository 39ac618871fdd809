package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"fmt"
	"html"
	"io"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/pkg/browser"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/gateway/httpapi"
	"github.com/doyen/doyen/proto/transport"
)

type uiCommand struct {
	Listen string `default:"127.0.0.1:0" env:"DOYEN_UI_LISTEN" placeholder:"ADDR" help:"Where to serve it, on loopback (default a free port)."`
	NoOpen bool   `help:"Only print the address."`
}

func (*uiCommand) Help() string {
	return "Serves the dashboard on loopback until it is interrupted, and passes its reads to a gateway. The address is a secret.\n\n" +
		formatExamples("doyen ui", "doyen ui --gateway 10.0.0.7:7420 --certs certs/admin --no-open")
}

func (c *uiCommand) Run(ctx context.Context, g *globals) error {
	if !transport.IsLoopback(c.Listen) {
		return usageErrorf("--listen %q is not a loopback address like 127.0.0.1:7422; from another machine, run doyen ui there", c.Listen)
	}
	sdk, err := g.dial(ctx, client.Config{})
	if err != nil {
		return err
	}
	defer sdk.Close()
	listener, err := transport.Endpoint{}.Listen(c.Listen)
	if err != nil {
		return err
	}
	defer listener.Close()

	token := rand.Text()
	url := fmt.Sprintf("http://%s/%s/", listener.Addr(), token)
	fmt.Fprintf(g.stdout, "%s\n", url)
	fmt.Fprintln(g.stderr, "The dashboard is at that address. Keep it to yourself, and press Ctrl-C to stop.")
	if !c.NoOpen {
		redirectPath, err := writeRedirectFile(url)
		if err != nil {
			return fmt.Errorf("%w; pass --no-open", err)
		}
		defer os.Remove(redirectPath) //nolint:errcheck // its token is valid only while this process runs
		// OpenFile may block until the browser exits, so nothing waits for this goroutine.
		go func() {
			browser.Stdout, browser.Stderr = io.Discard, io.Discard
			if err := browser.OpenFile(redirectPath); err != nil {
				fmt.Fprintf(g.stderr, "No browser opened (%v); paste the address into one.\n", err)
			}
		}()
	}

	server := &http.Server{
		Handler:           authorizeReads(token, httpapi.NewHandler(failoverConn{sdk})),
		ReadHeaderTimeout: 10 * time.Second, IdleTimeout: time.Minute,
		ErrorLog: slog.NewLogLogger(g.newLogger().Handler(), slog.LevelWarn),
	}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil // A signal is the normal way to stop.
}

// writeRedirectFile writes an owner-only HTML file that redirects to url. url contains the token, so
// it must not be in the browser's command line, which every user can read.
func writeRedirectFile(url string) (path string, err error) {
	file, err := os.CreateTemp("", "doyen-ui-*.html")
	if err != nil {
		return "", err
	}
	_, err = fmt.Fprintf(file, `<!doctype html><title>Doyen</title><meta http-equiv="refresh" content="0;url=%s">`, html.EscapeString(url))
	return file.Name(), cmp.Or(err, file.Close())
}

// authorizeReads allows only GET requests under /TOKEN/. The token is not a cookie, because a browser
// sends cookies to every port of a host, including other users' servers.
func authorizeReads(token string, handler http.Handler) http.Handler {
	handler = http.StripPrefix("/"+token, handler)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Content-Type-Options", "nosniff")
		requested, rest, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
		origin, site := r.Header.Get("Origin"), r.Header.Get("Sec-Fetch-Site")
		isSameOrigin := (origin == "" || origin == "http://"+r.Host) && (site == "" || site == "none" || site == "same-origin")
		switch {
		case subtle.ConstantTimeCompare([]byte(requested), []byte(token)) != 1:
			http.Error(w, "the address is wrong or out of date; use the one that `doyen ui` printed", http.StatusForbidden)
		case r.Method != http.MethodGet: // every mutating route uses POST
			w.Header().Set("Allow", http.MethodGet)
			http.Error(w, "`doyen ui` passes on reads only; make changes with the other commands", http.StatusMethodNotAllowed)
		case !isSameOrigin && (rest != "" || r.Header.Get("Sec-Fetch-Dest") != "document"): // the redirect file has another origin
			http.Error(w, "the request comes from a web page on another origin; open the address directly", http.StatusForbidden)
		case r.URL.Path == "/"+token:
			http.Redirect(w, r, r.URL.Path+"/", http.StatusFound)
		default:
			handler.ServeHTTP(w, r)
		}
	})
}
