//go:build system

package deploy

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/auth"
)

// composeService is a service in the output of Debian's `docker-compose config`.
type composeService struct {
	Command     string
	Environment map[string]string
	Healthcheck struct{ Test []string }
	Volumes     []string
	Ports       []string
	DependsOn   map[string]struct{} `json:"depends_on"`
}

// requireProxyIgnored runs probe, a command without its URL, with http_proxy set
// to a closed port.
func requireProxyIgnored(t *testing.T, probe []string) {
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()
	host := procs.Host{Env: []string{"http_proxy=http://" + procs.ReserveAddr(t), "no_proxy=", "NO_PROXY="}}
	if result := host.Run(t, slices.Concat(probe, []string{server.URL})...); result.Code != 0 {
		t.Errorf("%q fails when http_proxy is set: %+v", probe, result)
	}
}

func TestSystemComposeFileFormsCluster(t *testing.T) {
	t.Parallel()
	config := procs.Host{Env: []string{"CERTS_OWNER=1000:1000"}}.Run(t, "docker-compose", "-f", deployDir+"/compose.yaml", "config")
	if config.Code != 0 {
		t.Fatal(config.Stderr)
	}
	var project struct{ Services map[string]composeService }
	requireNoError(t, yaml.Unmarshal([]byte(config.Stdout), &project))

	var containers []container
	subnet, dns := procs.ReserveSubnet(t), map[string][]string{}
	for name, service := range project.Services {
		c := container{ip: fmt.Sprint(subnet, len(containers)+1), command: strings.Fields(service.Command), mounts: map[string]auth.Role{}}
		if service.DependsOn != nil {
			t.Errorf("service %s sets depends_on, expected no startup order", name)
		}
		for variable, value := range service.Environment {
			c.env = append(c.env, variable+"="+value)
		}
		for _, volume := range service.Volumes {
			parts := strings.Split(volume, ":")
			c.mounts[parts[1]] = ""
			if filepath.IsAbs(parts[0]) {
				c.mounts[parts[1]] = auth.Role(filepath.Base(parts[0]))
			}
		}
		healthCheck := service.Healthcheck.Test
		requireProxyIgnored(t, healthCheck[1:len(healthCheck)-1])
		c.probes = []string{strings.TrimPrefix(healthCheck[len(healthCheck)-1], "http://127.0.0.1:")}
		for _, port := range service.Ports {
			published := strings.Split(strings.TrimSuffix(port, "/tcp"), ":")
			c.gatewayPort = published[len(published)-1]
			if published[0] != "127.0.0.1" {
				t.Errorf("%s publishes %v on a non-loopback address", name, port)
			}
		}
		containers, dns[name] = append(containers, c), []string{c.ip}
	}
	requireClusterForms(t, containers, dns)
}
