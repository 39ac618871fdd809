//go:build system

package deploy

import (
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"

	"github.com/doyen/doyen/gateway/client"
	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/auth"
)

func TestSystemSidecarEdgeWitnessesApplication(t *testing.T) {
	t.Parallel()
	spec := decodeFiles(t, "sidecar.yaml")[0].(*apps.Deployment).Spec.Template.Spec
	edge, app := spec.InitContainers[0], spec.Containers[0]
	socketMount := edge.VolumeMounts[0]
	isSocketMount := func(m core.VolumeMount) bool {
		return m.Name == socketMount.Name && m.MountPath == socketMount.MountPath
	}
	if !slices.ContainsFunc(app.VolumeMounts, isSocketMount) {
		t.Fatalf("the application does not mount %v", socketMount)
	}
	socketDirectory, err := os.MkdirTemp("", "") // The path from t.TempDir is too long for a Unix socket.
	requireNoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(socketDirectory) })

	cluster, metrics := procs.Start(t, procs.Options{Cores: 1, Edges: 1, TLS: true}), procs.ReserveAddr(t)
	localize := strings.NewReplacer("$(POD)", "app-0", "$(POD_IP)", procs.ReserveSubnet(t)+"1", "/certs", cluster.GetCertsDirectory(auth.Edge), socketMount.MountPath, socketDirectory)
	flags := regexp.MustCompile(`--(join|core)=\S+`).ReplaceAllString(strings.Join(edge.Command[1:], " "), "")
	procs.Host{}.Start(t, slices.Concat([]string{procs.GetBinaryPath(t, edge.Command[0])}, strings.Fields(localize.Replace(flags)),
		[]string{"--join", cluster.Edges[0].Gossip, "--core", cluster.Cores[0].Addr, "--metrics", metrics})...).WaitForOutput("edge started")

	sdk, err := client.Dial(t.Context(), client.Config{Witness: localize.Replace(app.Env[0].Value), Certs: cluster.GetCertsDirectory(auth.Client), Timeout: procs.WaitTimeout})
	requireNoError(t, err)
	defer sdk.Close()
	procs.WaitForPage(t, "http://"+metrics+"/metrics", http.StatusOK, `doyen_budget_used_bytes{budget="witnessed_processes"} 16384`)
	_, err = sdk.Lock(t.Context(), "job")
	requireNoError(t, err)
}
