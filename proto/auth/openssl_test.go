//go:build system

package auth_test

import (
	"os/exec"
	"regexp"
	"testing"

	"github.com/doyen/doyen/proto/auth"
)

func TestDocumentedOpenSSLScriptCreatesValidEdgeCredentials(t *testing.T) {
	script := regexp.MustCompile("(?s)```sh\n(mkdir e1.*?)```").FindSubmatch(readFile(t, "../../docs/security.md"))
	if script == nil {
		t.Fatal("the recipe is not in the manual")
	}
	const ca = "openssl req -x509 -newkey rsa:2048 -noenc -keyout ca.key -out ca.crt -subj /CN=outside -days 100\n"
	shell := exec.CommandContext(t.Context(), "sh", "-ec", ca+string(script[1]))
	shell.Dir = t.TempDir()
	if output, err := shell.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	edge := loadCredentials(t, shell.Dir, "e1")
	caller, err := auth.FromConnection(runHandshake(t, edge.ClientTLS(auth.Edge), edge.ServerTLS(auth.Edge)).expectSuccess(t).serverState)
	if err != nil || caller.Name != "e1" || caller.Cluster != auth.DefaultCluster || len(edge.GossipKeys()) != 1 {
		t.Fatalf("got %+v, %v", caller, err)
	}
}
