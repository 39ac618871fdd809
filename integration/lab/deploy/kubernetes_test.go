//go:build system

package deploy

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"
	networking "k8s.io/api/networking/v1"
	policy "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"

	"github.com/doyen/doyen/integration/procs"
	"github.com/doyen/doyen/proto/auth"
)

func decodeManifests(t *testing.T) []runtime.Object { return decodeFiles(t, "kubernetes/*") }

// decodeFiles decodes all objects in the files that match pattern, and rejects unknown kinds and unknown
// or duplicate fields.
func decodeFiles(t *testing.T, pattern string) (objects []runtime.Object) {
	scheme := runtime.NewScheme()
	requireNoError(t, cmp.Or(apps.AddToScheme(scheme), core.AddToScheme(scheme), networking.AddToScheme(scheme), policy.AddToScheme(scheme)))
	decoder := serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDeserializer()
	paths, err := filepath.Glob(deployDir + "/" + pattern)
	requireNoError(t, err)
	for _, path := range paths {
		text, err := os.ReadFile(path)
		requireNoError(t, err)
		for document := range strings.SplitSeq(string(text), "\n---\n") {
			object, _, err := decoder.Decode([]byte(document), nil, nil)
			requireNoError(t, err)
			objects = append(objects, object)
		}
	}
	return objects
}

type pod struct {
	name, subdomain string
	core.PodTemplateSpec
}

// listSecrets returns the names of the Secrets that volume mounts.
func listSecrets(volume core.Volume) (names []string) {
	if volume.Secret != nil {
		return []string{volume.Secret.SecretName}
	}
	for _, source := range volume.Projected.Sources {
		names = append(names, source.Secret.Name)
	}
	return names
}

// The gossip key needs a separate Secret, because cert-manager writes only ca.crt, tls.crt and
// tls.key.
func TestSystemEdgeManifestMountsDocumentedGossipSecret(t *testing.T) {
	manual, err := os.ReadFile(deployDir + "/../operations.md")
	requireNoError(t, err)
	for _, object := range decodeManifests(t) {
		if edges, ok := object.(*apps.Deployment); ok {
			secrets := listSecrets(edges.Spec.Template.Spec.Volumes[0])
			if len(secrets) != 2 || !strings.Contains(string(manual), "secret generic "+secrets[1]+" --from-file "+auth.GossipFile) {
				t.Errorf("edges mount the Secrets %v; expected a second, which the manual creates from %s", secrets, auth.GossipFile)
			}
		}
	}
}

func (p pod) buildContainer(t *testing.T, ip string) container {
	spec := p.Spec.Containers[0]
	c := container{ip: ip, mounts: map[string]auth.Role{}}
	line := strings.Join(slices.Concat(spec.Command, spec.Args), " ")
	for _, v := range spec.Env {
		if v.ValueFrom != nil {
			v.Value = map[string]string{"metadata.name": p.name, "status.podIP": ip}[v.ValueFrom.FieldRef.FieldPath]
		}
		line, c.env = strings.ReplaceAll(line, "$("+v.Name+")", v.Value), append(c.env, v.Name+"="+v.Value)
	}
	c.command = strings.Fields(line)
	for _, mount := range spec.VolumeMounts {
		c.mounts[mount.MountPath] = ""
		for _, volume := range p.Spec.Volumes {
			if volume.Name == mount.Name {
				c.mounts[mount.MountPath] = auth.Role(strings.TrimPrefix(listSecrets(volume)[0], "doyen-"))
			}
		}
	}
	for _, probe := range []*core.Probe{spec.ReadinessProbe, spec.LivenessProbe} {
		i := slices.IndexFunc(spec.Ports, func(port core.ContainerPort) bool { return port.Name == probe.HTTPGet.Port.StrVal })
		if i < 0 {
			t.Fatalf("%s has no port %s", p.name, probe.HTTPGet.Port.StrVal)
		}
		c.probes = append(c.probes, fmt.Sprint(spec.Ports[i].ContainerPort, probe.HTTPGet.Path))
	}
	return c
}

// The cluster must form using only the DNS records that Kubernetes publishes before any pod is
// ready.
func TestSystemManifestsOnFirstStartFormCluster(t *testing.T) {
	t.Parallel()
	var pods []pod
	var services []*core.Service
	for _, object := range decodeManifests(t) {
		switch o := object.(type) {
		case *core.Service:
			services = append(services, o)
		case *apps.StatefulSet:
			if o.Spec.PodManagementPolicy != apps.ParallelPodManagement {
				t.Fatalf("StatefulSet %s starts pods sequentially, expected podManagementPolicy Parallel", o.Name)
			}
			for i := range *o.Spec.Replicas {
				pods = append(pods, pod{fmt.Sprint(o.Name, "-", i), o.Spec.ServiceName, o.Spec.Template})
			}
		case *apps.Deployment:
			for i := range *o.Spec.Replicas {
				pods = append(pods, pod{fmt.Sprint(o.Name, "-", i), "", o.Spec.Template})
			}
		}
	}

	var containers []container
	subnet, dns := procs.ReserveSubnet(t), map[string][]string{}
	for i, p := range pods {
		c := p.buildContainer(t, fmt.Sprint(subnet, i+1))
		for _, s := range services {
			switch {
			case !labels.SelectorFromSet(s.Spec.Selector).Matches(labels.Set(p.Labels)):
			case s.Spec.ClusterIP != core.ClusterIPNone:
				c.gatewayPort = fmt.Sprint(s.Spec.Ports[0].Port)
			case s.Spec.PublishNotReadyAddresses:
				dns[s.Name] = append(dns[s.Name], c.ip)
				if p.subdomain == s.Name {
					dns[p.name+"."+s.Name] = []string{c.ip}
				}
			}
		}
		containers = append(containers, c)
	}
	requireClusterForms(t, containers, dns)
}
