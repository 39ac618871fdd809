//go:build system

package ops

import (
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

// Each client script takes a URL, and runs with a credentials directory as its working directory.
const (
	pythonClient = `import ssl, sys, urllib.request as r
context = ssl.create_default_context(cafile="ca.crt")
context.verify_flags |= ssl.VERIFY_X509_STRICT
context.load_cert_chain("tls.crt", "tls.key")
r.build_opener(r.ProxyHandler({}), r.HTTPSHandler(context=context)).open(sys.argv[1]).read()`
	nodeClient = `const [ca, cert, key] = ["ca.crt", "tls.crt", "tls.key"].map((name) => fs.readFileSync(name));
https.get(process.argv[1], { ca, cert, key }, (response) => process.exit(response.statusCode === 200 ? 0 : 1));`
)

// requireVerifiedClients calls each machine's gateway with clients that verify host names.
func (d *deployment) requireVerifiedClients(machines ...int) {
	d.t.Helper()
	for _, client := range [][]string{
		{"python3", "-c", pythonClient},
		{"node", "-e", nodeClient},
		strings.Fields("curl -fsS --noproxy * --cacert ca.crt --cert tls.crt --key tls.key"),
	} {
		for _, n := range machines {
			url := "https://" + d.getHost(n) + ":7421/v1/locks"
			if result := (procs.Host{}).Run(d.t, slices.Concat([]string{"env", "-C", d.getPath("certs/client")}, client, []string{url})...); result.Code != 0 {
				d.t.Errorf("%s could not get %s: %s", client[0], url, result.Stderr)
			}
		}
	}
}

func TestSystemDeployedGatewaysPassHostNameVerification(t *testing.T) {
	startDeployment(t).requireVerifiedClients(1, 2, 3)
}

func TestSystemUnitsServeProfilesOnLoopback(t *testing.T) {
	d := startDeployment(t)
	d.runShell(`SETTINGS="$SETTINGS DOYEN_PPROF=true"`, "configure", "on 10.0.0.1 systemctl restart doyen-core doyen-edge")
	for _, port := range []string{":7402", ":7422"} {
		procs.WaitForPage(t, "http://"+d.getLoopback(d.getHost(1))+port+"/debug/pprof/", http.StatusOK, "goroutine")
	}
}

func TestSystemUnitsRestartCrashedServer(t *testing.T) {
	t.Parallel()
	c := procs.Start(t, procs.Options{Cores: 1, Edges: 1})
	for unit, server := range map[string]*procs.Server{coreUnit: c.Cores[0], edgeUnit: c.Edges[0]} {
		server.Signal(syscall.SIGQUIT) // The runtime exits as it does after a panic.
		status, unitFile := strconv.Itoa(server.Wait()), readFile(t, deployDir, "systemd", unit+".service")
		noRestartPattern := regexp.MustCompile(`(?m)^(RestartPrevent|Success)ExitStatus=.*\b` + status + `\b`)
		if noRestartPattern.MatchString(unitFile) || !regexp.MustCompile(`(?m)^Restart=(always|on-failure)$`).MatchString(unitFile) {
			t.Errorf("%s.service does not restart a server that exits with %s", unit, status)
		}
	}
}
