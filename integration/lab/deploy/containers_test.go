//go:build system

package deploy

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/doyen/doyen/cmd/pki"
	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/auth"
	"github.com/doyen/doyen/proto/transport"
)

const deployDir = "../../../docs/deploy"

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// container is a container specification parsed from the Compose file or a manifest.
type container struct {
	ip           string
	command, env []string
	mounts       map[string]auth.Role // the credential role per mount path, or "" for an empty volume
	probes       []string             // formatted as PORT/PATH
	gatewayPort  string               // the port published to applications
}

var (
	addressPattern       = regexp.MustCompile(`([\w.-]+)(:\d+)`)
	advertiseFlagPattern = regexp.MustCompile(`(--advertise-\w+[= ])(\S+)`)
)

// rewriteArgs replaces the host names and mount paths in args with local ones. A name missing from
// dns fails the test, so no lookup or connection leaves loopback.
func (c container) rewriteArgs(t *testing.T, args []string, dns map[string][]string, paths map[string]string) []string {
	resolveHost := func(host string) []string {
		switch {
		case host == "0.0.0.0":
			return []string{c.ip}
		case transport.IsLoopback(host):
			return []string{host}
		case dns[host] == nil:
			t.Fatalf("%s does not resolve before the servers are ready", host)
		}
		return dns[host]
	}
	line := addressPattern.ReplaceAllStringFunc(strings.Join(args, " "), func(addr string) string {
		host, port, _ := strings.Cut(addr, ":")
		return strings.Join(resolveHost(host), ":"+port+",") + ":" + port
	})
	line = advertiseFlagPattern.ReplaceAllStringFunc(line, func(flag string) string {
		match := advertiseFlagPattern.FindStringSubmatch(flag)
		if !slices.Equal(resolveHost(match[2]), []string{c.ip}) {
			t.Fatalf("%s does not resolve to this container's address", flag)
		}
		return match[1] + c.ip
	})
	return strings.Fields(regexp.MustCompile(`[= ]/\w+`).ReplaceAllStringFunc(line, func(path string) string {
		if paths[path[1:]] == "" {
			t.Fatalf("nothing is mounted on %s", path[1:])
		}
		return path[:1] + paths[path[1:]]
	}))
}

// requireClusterForms runs containers, and checks that they pass their probes and form a cluster of
// three cores and three edges that grants a lock.
func requireClusterForms(t *testing.T, containers []container, dns map[string][]string) {
	certsDir := filepath.Join(t.TempDir(), "certs")
	requireNoError(t, pki.Init(certsDir, pki.Setup{}))
	for _, c := range containers {
		paths := map[string]string{}
		for path, role := range c.mounts {
			paths[path] = t.TempDir()
			if role != "" {
				requireNoError(t, os.CopyFS(paths[path], os.DirFS(filepath.Join(certsDir, string(role)))))
			}
		}
		// In this test a listener binds one address. In a container it binds the wildcard address,
		// so it requires an --advertise flag.
		line := strings.Join(c.command, " ")
		for _, wildcard := range regexp.MustCompile(`--(\w+)[= ]0\.0\.0\.0`).FindAllStringSubmatch(line, -1) {
			if wildcard[1] != "metrics" && !strings.Contains(line, "--advertise-"+wildcard[1]) {
				t.Errorf("%s lacks --advertise-%s", line, wildcard[1])
			}
		}
		args := c.rewriteArgs(t, c.command, dns, paths)
		args[0] = procs.GetBinaryPath(t, args[0])
		procs.Host{Env: c.rewriteArgs(t, c.env, dns, paths)}.Start(t, args...)
	}
	var gateways []string
	for _, c := range containers {
		if len(c.probes) == 0 {
			t.Errorf("%q has no probe", c.command)
		}
		for _, probe := range c.probes {
			procs.WaitForPage(t, "http://"+c.ip+":"+probe, http.StatusOK, "ok")
		}
		if c.gatewayPort != "" {
			gateways = append(gateways, c.ip+":"+c.gatewayPort)
		}
	}
	if len(gateways) != 3 {
		t.Fatalf("the published gateways are %v, expected 3", gateways)
	}
	for _, gateway := range gateways {
		cli := procs.CLI{T: t, Gateways: gateway, Certs: filepath.Join(certsDir, "admin")}
		procs.WaitUntil(t, "3 edges up and 3 healthy cores", func() error {
			if result := cli.Run("status"); !strings.Contains(result.Stdout, "3 up, 0 failed") || !strings.Contains(result.Stdout, "3 of 3 healthy") {
				return fmt.Errorf("%+v", result)
			}
			return nil
		})
		cli.MustRun("lock", "job", "--", "true")
	}
}
