package transport

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func expectError(t *testing.T, err error, cause string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "\n") {
		t.Errorf("got error %v, expected one line containing %q", err, cause)
	}
}

func TestParseAddressesNormalizesUserInput(t *testing.T) {
	got, err := ParseAddresses([]string{" Edge-1.TEST:7420 , ,127.0.0.1:07420\r\nedge-1.test:7420,", "", "[0:0::1]:1\r", "[fe80::1%Eth0]:2"})
	expected := []string{"edge-1.test:7420", "127.0.0.1:7420", "[::1]:1", "[fe80::1%Eth0]:2"}
	if err != nil || !slices.Equal(got, expected) {
		t.Fatalf("got %q, %v", got, err)
	}
}

func TestParseAddressesInvalidAddressIsQuotedInError(t *testing.T) {
	for _, invalidAddr := range []string{"edge", "edge:", ":7420", "edge:0", "edge:65536", "edge:http", "http://edge", "a b:1", "a:1 b:2", "::1:7420", "a..b:1"} {
		_, err := ParseAddresses([]string{"good:1," + invalidAddr})
		expectError(t, err, `"`+invalidAddr+`"`)
	}
}

func TestGetAdvertisedAddressDefaultsToBoundAddress(t *testing.T) {
	parseBoundAddress := func(text string) net.Addr { return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(text)) }
	for _, c := range [][3]string{
		{"127.0.0.1:7400", "", "127.0.0.1:7400"},
		{"[::]:7400", " C1.test:9 ", "c1.test:9"},
		{"0.0.0.0:7400", "c1.test", "c1.test:7400"},
		{"0.0.0.0:7400", "c1.test:0", "c1.test:7400"},
		{"[::]:7400", "2001:db8::1", "[2001:db8::1]:7400"},
	} {
		if got, err := GetAdvertisedAddress(parseBoundAddress(c[0]), c[1]); got != c[2] {
			t.Errorf("%q: got %q, %v", c, got, err)
		}
	}
	for advertise, cause := range map[string]string{"": "--advertise", "0.0.0.0:1": "cannot advertise", ":1": "cannot advertise", "c1:x": "bad port"} {
		_, err := GetAdvertisedAddress(parseBoundAddress("[::]:7400"), advertise)
		expectError(t, err, cause)
	}
}

func TestIsLoopbackAcceptsOnlyLoopbackIPAndLocalhost(t *testing.T) {
	for addr, expected := range map[string]bool{
		"127.0.0.1:1": true, "127.9.9.9": true, "[::1]:1": true, "[::1]": true, "LocalHost:1": true,
		":1": false, "": false, "0.0.0.0:1": false, "[::]:1": false, "192.0.2.1:1": false, "localhost.test:1": false, "127.0.0.1.test:1": false,
	} {
		if IsLoopback(addr) != expected {
			t.Errorf("%q: expected %v", addr, expected)
		}
	}
}

func FuzzAddressesIsIdempotent(f *testing.F) {
	f.Add(" A:1,[::FFFF:1.2.3.4]:02\r\n[fe80::1%x]:3")
	f.Fuzz(func(t *testing.T, text string) {
		normalized, _ := ParseAddresses([]string{text})
		if renormalized, err := ParseAddresses(normalized); err != nil || !slices.Equal(normalized, renormalized) {
			t.Fatalf("%q gave %q, then %q, %v", text, normalized, renormalized, err)
		}
	})
}
