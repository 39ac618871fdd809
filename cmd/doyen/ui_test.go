package main

import (
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func (r *harness) startUI(flags ...string) (*invocation, *url.URL) {
	call := r.startCommand(append([]string{"ui"}, flags...)...)
	r.waitForText(&call.stdout, "\n")
	address, err := url.Parse(strings.TrimSpace(call.stdout.String()))
	if err != nil {
		r.t.Fatal(err)
	}
	return call, address
}

func TestUIForwardsOnlySameOriginReads(t *testing.T) {
	r := newHarness(t)
	call, page := r.startUI("--no-open")
	if _, other := r.startUI("--no-open"); other.Path == page.Path || len(page.Path) < 26 {
		t.Errorf("two runs have the paths %s and %s", page.Path, other.Path)
	}
	root, pageURL := "http://"+page.Host, page.String()
	for _, c := range []struct {
		method, url, headers string
		status               int
		text                 string
	}{
		{"GET", pageURL, "", 200, "<title>Doyen"},
		{"GET", strings.TrimSuffix(pageURL, "/"), "", 200, "<title>Doyen"},
		{"GET", pageURL, "Sec-Fetch-Site=cross-site Sec-Fetch-Dest=document", 200, "<title>Doyen"},
		{"GET", pageURL + "v1/status", "Sec-Fetch-Site=same-origin Origin=" + root, 200, `"e1"`},
		{"GET", pageURL + "v1/groups/owners?group=none", "", 404, "NOT_FOUND"},
		{"GET", root + "/", "", 403, "address is wrong"},
		{"GET", root + "/v1/status", "", 403, "address is wrong"},
		{"GET", root + strings.ToLower(page.Path) + "v1/status", "", 403, "address is wrong"},
		{"GET", pageURL, "Sec-Fetch-Site=cross-site Sec-Fetch-Dest=iframe", 403, "another origin"},
		{"GET", pageURL + "v1/status", "Sec-Fetch-Site=same-site Sec-Fetch-Dest=document", 403, "another origin"},
		{"GET", pageURL + "v1/status", "Origin=http://localhost", 403, "another origin"},
		{"POST", pageURL + "v1/groups/set", "", 405, "reads only"},
		{"GET", pageURL + "v1/groups/set", "X-HTTP-Method-Override=POST", 405, "does not take"},
		{"GET", pageURL + "v1/core/backup", "", 405, "does not take"},
	} {
		request, err := http.NewRequestWithContext(t.Context(), c.method, c.url, nil)
		if err != nil {
			t.Fatal(err)
		}
		for header := range strings.FieldsSeq(c.headers) {
			name, value, _ := strings.Cut(header, "=")
			request.Header.Set(name, value)
		}
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			t.Fatal(err)
		}
		body, err := io.ReadAll(response.Body)
		response.Body.Close()
		if err != nil || response.StatusCode != c.status || !strings.Contains(string(body), c.text) {
			t.Errorf("%s %s with %q gave %d %q (%v); expected %d with %q", c.method, c.url, c.headers, response.StatusCode, body, err, c.status, c.text)
		}
	}
	call.stop(nil)
	if code := r.waitForExit(call).code; code != 0 {
		t.Errorf("when interrupted it exits %d: %s", code, &call.stderr)
	}
	r.expectError(2, "not a loopback address", "ui", "--no-open", "--listen", ":0")
}

func TestUIOmitsTokenFromBrowserArguments(t *testing.T) {
	r, dir := newHarness(t), t.TempDir()
	for _, opener := range []string{"xdg-open", "open"} {
		if err := os.WriteFile(filepath.Join(dir, opener), []byte("#!/bin/sh\necho \"$@\" >\"${0%/*}/arguments\"\n"), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("PATH", dir)
	call, page := r.startUI()
	var arguments []byte
	r.waitUntil("the browser is opened", func() bool {
		arguments, _ = os.ReadFile(filepath.Join(dir, "arguments"))
		return len(arguments) > 0
	})
	launcher := strings.TrimPrefix(strings.TrimSpace(string(arguments)), "file://")
	content, err := os.ReadFile(launcher)
	if err != nil || strings.Contains(launcher, strings.Trim(page.Path, "/")) || !strings.Contains(string(content), page.String()) {
		t.Fatalf("the browser was given %q, which holds %q (%v)", arguments, content, err)
	}
	if info, err := os.Stat(launcher); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the launcher is not private: %v, %v", info, err)
	}
	call.stop(nil)
	r.waitForExit(call)
	if _, err := os.Stat(launcher); !os.IsNotExist(err) {
		t.Errorf("the launcher was left behind: %v", err)
	}
}
