// Package netns creates isolated hosts for a test: Linux network namespaces on one bridge,
// with nftables rules for network partitions. It needs root, iproute2 and nftables. It does
// not modify the machine's own namespace, and no host has an external route. It is not stable
// API.
package netns

import (
	"crypto/rand"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/doyen/doyen/integration/procs"
)

const chain = "inet faults input"

// Network is a bridge and its hosts. Use it from one goroutine.
type Network struct {
	t               testing.TB
	bridgeNamespace string // also the prefix of the other namespaces' names
	cleanupInput    io.Writer
	hosts           map[string]procs.Host
}

// New creates a network with no hosts. Call it before starting any process on it.
func New(t testing.TB) *Network {
	t.Helper()
	// The cleanup process reads namespace names from stdin and deletes them at EOF, which occurs
	// even if the test binary is killed or times out.
	cleanup := exec.Command("sh", "-c", `for name in $(cat); do ip netns delete "$name" || status=1; done; exit ${status:-0}`)
	cleanup.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cleanupInput, err := cleanup.StdinPipe()
	if err == nil {
		err = cleanup.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	n := &Network{t: t, bridgeNamespace: "doyen-" + rand.Text()[:8], cleanupInput: cleanupInput, hosts: map[string]procs.Host{}}
	t.Cleanup(func() {
		cleanupInput.Close()
		if err := cleanup.Wait(); err != nil {
			t.Errorf("deleting the namespaces %s*: %v", n.bridgeNamespace, err)
		}
	})
	n.createNamespace(n.bridgeNamespace)
	n.runIP(n.bridgeNamespace, "link add hub up type bridge")
	return n
}

func (n *Network) createNamespace(namespace string) {
	n.t.Helper()
	if _, err := fmt.Fprintln(n.cleanupInput, namespace); err != nil {
		n.t.Fatal(err)
	}
	n.runCommand("", "ip", "netns", "add", namespace)
}

func (n *Network) runCommand(input string, args ...string) {
	n.t.Helper()
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdin = strings.NewReader(input)
	if output, err := cmd.CombinedOutput(); err != nil {
		n.t.Fatalf("%q with %q, which needs root, iproute2 and nftables: %v\n%s", args, input, err, output)
	}
}

func (n *Network) runIP(namespace string, commands ...string) {
	n.t.Helper()
	n.runCommand(strings.Join(commands, "\n")+"\n", "ip", "-netns", namespace, "-batch", "-")
}

func (n *Network) runNft(name, script string) {
	n.t.Helper()
	n.runCommand(script+"\n", append(n.Host(name).Prefix, "nft", "-f", "-")...)
}

// Host returns the named host, and creates it on first use. It can be used as
// procs.Options.SelectHost.
func (n *Network) Host(name string) procs.Host {
	n.t.Helper()
	if host, exists := n.hosts[name]; exists {
		return host
	}
	hostNumber := len(n.hosts) + 1
	namespace, port := fmt.Sprint(n.bridgeNamespace, "-", hostNumber), fmt.Sprint("port", hostNumber)
	host := procs.Host{Prefix: []string{"ip", "netns", "exec", namespace}, IP: fmt.Sprintf("10.99.%d.%d", hostNumber/256, hostNumber%256)}
	n.hosts[name] = host
	n.createNamespace(namespace)
	n.runIP(n.bridgeNamespace, "link add "+port+" type veth peer name eth0 netns "+namespace, "link set "+port+" master hub up")
	n.runIP(namespace, "link set lo up", "address add "+host.IP+"/16 dev eth0", "link set eth0 up")
	n.runNft(name, "add table inet faults\nadd chain "+chain+" { type filter hook input priority 0; }")
	return host
}

// Block drops every packet from the hosts in from to those in to, in that direction only.
func (n *Network) Block(from, to []string) {
	n.t.Helper()
	n.DropPackets(from, to, 100)
}

// Partition blocks traffic between a and b in both directions. Hosts in neither set still
// reach both.
func (n *Network) Partition(a, b []string) {
	n.t.Helper()
	n.Block(a, b)
	n.Block(b, a)
}

// DropPackets drops percent of the packets from the hosts in from to those in to. The receiver
// drops them, so the sender gets no error.
func (n *Network) DropPackets(from, to []string, percent int) {
	n.t.Helper()
	randomMatch := ""
	if percent < 100 {
		randomMatch = fmt.Sprint("numgen random mod 100 < ", percent)
	}
	for _, receiver := range to {
		var rules strings.Builder
		for _, sender := range from {
			if sender != receiver {
				fmt.Fprintln(&rules, "add rule", chain, "ip saddr", n.Host(sender).IP, randomMatch, "drop")
			}
		}
		n.runNft(receiver, rules.String())
	}
}

// Heal removes all drop rules.
func (n *Network) Heal() {
	n.t.Helper()
	for name := range n.hosts {
		n.runNft(name, "flush chain "+chain)
	}
}
