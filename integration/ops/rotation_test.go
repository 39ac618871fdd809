//go:build system

package ops

import (
	"crypto/tls"
	"encoding/pem"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/auth"
)

// requireCurrentCertificates checks that each TLS port presents the certificate in the operator's
// directory to a new connection.
func (d *deployment) requireCurrentCertificates() {
	d.t.Helper()
	caller, err := auth.Load(d.getPath("certs/core"), nil) // Every port accepts this role.
	requireNoError(d.t, err)
	for port, role := range map[string]string{":7400": "core", ":7401": "core", ":7420": "edge", ":7421": "edge"} {
		expected, _ := pem.Decode([]byte(readFile(d.t, d.getPath("certs", role, auth.CertFile))))
		for n := 1; n <= 3; n++ {
			config := caller.ClientTLS()
			config.NextProtos = []string{"h2", "http/1.1"}
			conn, err := tls.Dial("tcp", d.getHost(n)+port, config)
			requireNoError(d.t, err)
			if string(conn.ConnectionState().PeerCertificates[0].Raw) != string(expected.Bytes) {
				d.t.Errorf("%s%s presents an outdated certificate", d.getHost(n), port)
			}
			conn.Close()
		}
	}
}

func TestSystemCertificateAndCARotationUnderLoadKeepsLeases(t *testing.T) {
	d := startDeployment(t)
	activeLoad := d.startWorkload()
	initialCertificate := readFile(t, d.getPath("certs/edge", auth.CertFile))
	d.runProcedure("Certificates")
	if readFile(t, d.getPath("certs/edge", auth.CertFile)) == initialCertificate {
		t.Error("the certificate is unchanged")
	}
	d.requireCurrentCertificates()

	for role, unit := range map[string]string{"core": coreUnit, "edge": edgeUnit} {
		file := d.getPath("machines", d.getHost(1), "etc/doyen", role, auth.CertFile)
		requireNoError(t, os.Truncate(file, int64(len(readFile(t, file))/2)))
		procs.WaitUntil(t, unit+" to report the truncated certificate", func() error {
			d.requireCurrentCertificates()
			if log := d.getServer(1, unit).Stderr(); !strings.Contains(log, "tls.crt is empty, cut short") {
				return os.ErrNotExist
			}
			return nil
		})
	}
	d.requireCurrentCertificates()

	requireNoError(t, os.CopyFS(d.getPath("old"), os.DirFS(d.getPath("certs/admin"))))
	d.runProcedure("The CA")
	d.requireCurrentCertificates()
	// Add the new CA to the old identity's bundle, so that only server-side verification can fail.
	runCommand(t, "sh", "-c", `cat "$0" >> "$1"`, d.getPath("certs/admin", auth.CAFile), d.getPath("old", auth.CAFile))
	if result := d.newCLI("../old").Run("status", "--timeout", "2s"); result.Code == 0 || !strings.Contains(result.Stderr, "does not accept certificates from CA") {
		t.Errorf("a certificate from the dropped CA got %+v", result)
	}
	activeLoad.requireNoReassignment()
}

func TestSystemGossipKeyRotationWithMachineDownKeepsLeader(t *testing.T) {
	d := startDeployment(t)
	activeLoad := d.startWorkload()
	d.runShell("on 10.0.0.3 systemctl stop doyen-core doyen-edge")
	readLeaderChangeSeries := func() (lines []string) {
		for n := 1; n <= 2; n++ {
			for line := range strings.Lines(d.waitForPage(n, edgeUnit, "/metrics", http.StatusOK, "\ndoyen_edge_converged 1\n")) {
				if strings.HasPrefix(line, "doyen_edge_doyen_changes_total") {
					lines = append(lines, line)
				}
			}
		}
		return lines
	}
	const zeroWrongKeySeries = "\n" + `doyen_edge_gossip_dropped_total{cause="wrong_key"} 0` + "\n"
	for n := 1; n <= 2; n++ {
		d.waitForPage(n, edgeUnit, "/metrics", http.StatusOK, "\n"+`doyen_edge_members{status="up"} 2`)
	}
	before := strings.Join(readLeaderChangeSeries(), "")

	d.runProcedure("The gossip key", `HOSTS="10.0.0.1 10.0.0.2"`)
	for n := 1; n <= 2; n++ {
		d.waitForPage(n, edgeUnit, "/metrics", http.StatusOK, zeroWrongKeySeries)
	}

	d.runShell("on 10.0.0.3 systemctl start doyen-core doyen-edge")
	d.waitForPage(3, edgeUnit, "/readyz", http.StatusServiceUnavailable, "gossip key")
	d.runShell("push_certs 10.0.0.3", "ready edge 10.0.0.3")
	d.waitForPage(1, edgeUnit, "/metrics", http.StatusOK, "\n"+`doyen_edge_members{status="up"} 3`)
	if after := strings.Join(readLeaderChangeSeries(), ""); after != before || before == "" {
		t.Errorf("the gossip leader change counters differ or are missing: from\n%sto\n%s", before, after)
	}
	activeLoad.requireNoReassignment()
}
