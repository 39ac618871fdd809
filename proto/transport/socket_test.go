package transport

import (
	"net"
	"os"
	"slices"
	"strings"
	"testing"
)

func TestParseGatewayAddressesAcceptsSockets(t *testing.T) {
	actual, err := ParseGatewayAddresses([]string{" unix:///run//Doyen/edge.sock,unix://@edge", "unix:///run/Doyen/edge.sock,Host:1"})
	if expected := []string{"unix:///run/Doyen/edge.sock", "unix://./@edge", "host:1"}; err != nil || !slices.Equal(actual, expected) {
		t.Errorf("got %q, %v; expected %q", actual, err, expected)
	}
	for _, text := range []string{"unix://", "unix://a\x00b", "unix://" + strings.Repeat("x", maxSocketPathBytes+1), "/run/edge.sock"} {
		if _, err := ParseGatewayAddresses([]string{text}); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
	if _, err := ParseAddresses([]string{"unix:///run/edge.sock"}); err == nil {
		t.Error("ParseAddresses, which reads the addresses that peers send, accepted a socket")
	}
	if name := getHostName("unix:///run/edge.sock"); name != "" {
		t.Errorf("a socket has the DNS name %q", name)
	}
}

func listenOnTestSocket(t *testing.T) net.Listener {
	t.Helper()
	listener, err := ListenSocket(t.Context(), "edge.sock")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	return listener
}

func TestListenSocketReplacesOnlyStaleSocket(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := os.WriteFile("file", nil, 0o600); err != nil {
		t.Fatal(err)
	}
	listener := listenOnTestSocket(t)
	for path, expected := range map[string]string{"edge.sock": "another process listens", "file": "not a socket", "missing/edge.sock": "existing directory"} {
		if _, err := ListenSocket(t.Context(), path); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%s: got %v, expected an error with %q", path, err, expected)
		}
	}
	listener.(*socketListener).SetUnlinkOnClose(false) // as after a crash
	listener.Close()
	listener = listenOnTestSocket(t)
	if info, err := os.Stat("edge.sock"); err != nil || info.Mode().Perm() != 0o660 {
		t.Errorf("got %v, %v; expected the mode 0660", info, err)
	}
	listener.Close()
	if _, err := os.Stat("edge.sock"); !os.IsNotExist(err) {
		t.Errorf("Close left the socket: %v", err)
	}
}

func TestSocketPeersAreDistinctAndUnnamedOnesHaveNoProcess(t *testing.T) {
	t.Chdir(t.TempDir())
	listener := listenOnTestSocket(t)
	peers := []net.Addr{nil, new(net.TCPAddr)}
	for range 2 {
		outbound, err := System{}.Dial(t.Context(), "unix://edge.sock")
		if err != nil {
			t.Fatal(err)
		}
		defer outbound.Close()
		inbound, err := listener.Accept()
		if err != nil {
			t.Fatal(err)
		}
		defer inbound.Close()
		peers = append(peers, inbound.RemoteAddr())
	}
	if peers[2].String() == peers[3].String() {
		t.Errorf("two connections have the address %v", peers[2])
	}
	for _, peer := range peers {
		for _, socketName := range []string{"", "@", "@doyen-other"} {
			if _, err := OpenPeerProcess(peer, socketName); err == nil {
				t.Errorf("the peer %v was accepted as the owner of %q", peer, socketName)
			}
		}
	}
}
