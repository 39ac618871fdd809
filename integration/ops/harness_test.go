//go:build system

package ops

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/doyen/doyen/integration/procs"
)

const (
	manualPath      = "../../docs/operations.md"
	deployDir       = "../../docs/deploy"
	preambleHeading = "Before each procedure"
	coreUnit        = "doyen-core"
	edgeUnit        = "doyen-edge"
)

var binaryNames = []string{"doyen", coreUnit, edgeUnit}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readFile(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	requireNoError(t, err)
	return string(text)
}

// runCommand returns the output of args, and fails the test on a nonzero exit status.
func runCommand(t *testing.T, args ...string) string {
	t.Helper()
	result := procs.Host{}.Run(t, args...)
	if result.Code != 0 {
		t.Fatalf("%q: %+v", args, result)
	}
	return result.Stdout + result.Stderr
}

// parseProcedures maps each heading of the manual to its concatenated shell code blocks.
func parseProcedures(t *testing.T) map[string]string {
	scripts, heading := map[string]string{}, ""
	for _, match := range regexp.MustCompile("(?ms)^#+ ([^\n]+)|^```sh\n(.*?)^```").FindAllStringSubmatch(readFile(t, manualPath), -1) {
		if match[1] != "" {
			heading = match[1]
		} else {
			scripts[heading] += match[2]
		}
	}
	return scripts
}

// deployment simulates the manual's machines: 10.0.0.N is a directory and a loopback address. It
// replaces systemd, and starts each server from its installed unit file.
type deployment struct {
	t        *testing.T
	dir      string // the operator's working directory
	subnet   string
	env      []string
	requests chan systemctlRequest
	servers  map[serviceKey]*procs.Process
}

type serviceKey struct{ host, unit string }

// systemctlRequest is one invocation of the systemctl stub.
type systemctlRequest struct {
	host string
	args []string
	done chan struct{}
}

// startDeployment returns a deployment on which the "Deploy" procedure has run.
func startDeployment(t *testing.T) *deployment {
	d := newDeployment(t)
	d.runProcedure("Deploy")
	return d
}

// newDeployment returns a deployment with empty machines and an unpacked release.
func newDeployment(t *testing.T) *deployment {
	t.Parallel()
	d := &deployment{t: t, dir: t.TempDir(), subnet: procs.ReserveSubnet(t), requests: make(chan systemctlRequest), servers: map[serviceKey]*procs.Process{}}
	for n := 1; n <= 6; n++ {
		d.resetMachine(n)
	}
	requireNoError(t, os.CopyFS(d.getPath("release/deploy"), os.DirFS(deployDir)))
	for _, name := range binaryNames {
		requireNoError(t, os.Symlink(procs.GetBinaryPath(t, name), d.getPath("release", name)))
	}
	supervisor := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		args, _ := io.ReadAll(r.Body) // A truncated request fails in handleSystemctl.
		request := systemctlRequest{r.URL.Path[1:], strings.Fields(string(args)), make(chan struct{})}
		select {
		case d.requests <- request:
			<-request.done
		case <-t.Context().Done():
		}
	}))
	t.Cleanup(supervisor.Close)
	stubDir, err := filepath.Abs("testdata/bin")
	requireNoError(t, err)
	d.env = []string{
		"PATH=" + stubDir + ":" + os.Getenv("PATH"), "SUPERVISOR=" + supervisor.URL, "MACHINES=" + d.getPath("machines"),
		"http_proxy=http://" + procs.ReserveAddr(t), "no_proxy=", "NO_PROXY=", // a closed port, which no procedure may use
		"SETTINGS=DOYEN_MAX_TTL=5s", // shortens the grant blackout after a restore
	}
	return d
}

func (d *deployment) getHost(n int) string { return fmt.Sprint(d.subnet, n) }
func (d *deployment) getPath(path ...string) string {
	return filepath.Join(d.dir, filepath.Join(path...))
}

func (d *deployment) getServer(n int, unit string) *procs.Process {
	return d.servers[serviceKey{d.getHost(n), unit}]
}

// resetMachine kills the servers of machine n and recreates its empty file system.
func (d *deployment) resetMachine(n int) {
	for _, unit := range []string{coreUnit, edgeUnit} {
		if p := d.getServer(n, unit); p != nil {
			p.Kill()
		}
	}
	requireNoError(d.t, os.RemoveAll(d.getPath("machines", d.getHost(n))))
	for _, dir := range []string{"etc/systemd/system", "usr/local/bin", "var/lib"} {
		requireNoError(d.t, os.MkdirAll(d.getPath("machines", d.getHost(n), dir), 0o755))
	}
}

// runProcedure runs setupLines and then the manual's code blocks under heading.
func (d *deployment) runProcedure(heading string, setupLines ...string) {
	d.t.Helper()
	procedure := parseProcedures(d.t)[heading]
	if procedure == "" {
		d.t.Fatalf("the manual has no procedure %q", heading)
	}
	d.runShell(append(setupLines, procedure)...)
}

func (d *deployment) runShell(lines ...string) {
	d.t.Helper()
	script := strings.ReplaceAll(parseProcedures(d.t)[preambleHeading]+strings.Join(lines, "\n"), "10.0.0.", d.subnet)
	bash := procs.Host{Env: d.env}.Start(d.t, "env", "-C", d.dir, "bash", "-c", script)
	for deadline := time.Now().Add(2 * procs.WaitTimeout); bash.IsRunning() && time.Now().Before(deadline); {
		select {
		case request := <-d.requests:
			d.handleSystemctl(request)
		case <-time.After(20 * time.Millisecond):
		}
	}
	if bash.IsRunning() || bash.Wait() != 0 {
		d.t.Fatalf("the script failed:\n%s\n%s", script, bash.Stderr())
	}
}

func (d *deployment) handleSystemctl(request systemctlRequest) {
	defer close(request.done)
	subcommand, units := request.args[0], request.args[1:]
	if len(units) > 0 && units[0] == "--now" {
		subcommand, units = map[string]string{"enable": "start", "disable": "stop"}[subcommand], units[1:]
	}
	if !slices.Contains([]string{"start", "stop", "restart", "daemon-reload"}, subcommand) {
		d.t.Fatalf("the systemctl stub does not support %q", request.args)
	}
	for _, unit := range units {
		key := serviceKey{request.host, unit}
		if p := d.servers[key]; p != nil && p.IsRunning() {
			if subcommand == "start" {
				continue
			}
			if code := p.Terminate(); code != 0 {
				d.t.Fatalf("%v exited with status %d", key, code)
			}
		}
		if subcommand != "stop" {
			d.servers[key] = d.startService(key)
		}
	}
}

func (d *deployment) startService(key serviceKey) *procs.Process {
	root := d.getPath("machines", key.host)
	unit := strings.ReplaceAll(readFile(d.t, root, "etc/systemd/system", key.unit+".service"), "\\\n", " ")
	getSetting := func(name string) string {
		return regexp.MustCompile("(?m)^" + name + "=(.*)").FindStringSubmatch(unit)[1]
	}
	env := strings.Fields(readFile(d.t, root, getSetting("EnvironmentFile")))
	args := strings.Fields(os.Expand(getSetting("ExecStart"), func(name string) string {
		return env[slices.IndexFunc(env, func(v string) bool { return strings.HasPrefix(v, name+"=") })][len(name)+1:]
	}))
	for i, arg := range args {
		if filepath.IsAbs(arg) {
			args[i] = root + arg
		} else {
			args[i] = strings.ReplaceAll(arg, ",127.0.0.1:", ","+d.getLoopback(key.host)+":")
		}
	}
	return procs.Host{Env: env}.Start(d.t, args...)
}

// getLoopback returns the address that replaces 127.0.0.1 on the machine at host.
func (d *deployment) getLoopback(host string) string {
	return d.subnet + "10" + strings.TrimPrefix(host, d.subnet)
}

// newCLI returns a CLI that connects to the first three machines with the certificate of identity.
func (d *deployment) newCLI(identity string) procs.CLI {
	return procs.CLI{T: d.t, Gateways: fmt.Sprintf("%[1]s1:7420,%[1]s2:7420,%[1]s3:7420", d.subnet), Certs: d.getPath("certs", identity)}
}

// waitForPage waits until path on the metrics port of unit on machine n returns status and contains
// text.
func (d *deployment) waitForPage(n int, unit, path string, status int, text string) string {
	d.t.Helper()
	port := map[string]string{coreUnit: ":7402", edgeUnit: ":7422"}[unit]
	return procs.WaitForPage(d.t, "http://"+d.getHost(n)+port+path, status, text)
}

// requireVoters checks that the core members are exactly machines, and that all are voters.
func (d *deployment) requireVoters(machines ...int) {
	d.t.Helper()
	type member struct {
		Name  string
		Voter bool
	}
	var actual, expected []member
	for _, n := range machines {
		expected = append(expected, member{d.getHost(n), true})
	}
	requireNoError(d.t, d.newCLI("admin").RunJSON(&actual, "core", "members"))
	if !slices.Equal(actual, expected) {
		d.t.Fatalf("the cores are %v, expected %v", actual, expected)
	}
}
