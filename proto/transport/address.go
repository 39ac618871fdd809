package transport

import (
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// address is a host and port in canonical form, so that equivalent addresses compare equal.
type address struct {
	host string
	port uint16
}

func (a address) String() string { return net.JoinHostPort(a.host, strconv.Itoa(int(a.port))) }

// isWildcard reports whether a listener on a binds every interface.
func (a address) isWildcard() bool { return a.host == "" || net.ParseIP(a.host).IsUnspecified() }

var hostNamePattern = regexp.MustCompile(`^([\w-]+(\.[\w-]+)*\.?)?$`)

// parseAddress accepts an empty host and port 0, as listeners do.
func parseAddress(text string) (address, error) {
	text = strings.TrimSpace(text)
	host, portText, err := net.SplitHostPort(text)
	if err != nil || strings.Contains(text, "/") {
		return address{}, fmt.Errorf("address %q is not HOST:PORT; write it like 127.0.0.1:7420 or [::1]:7420", text)
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return address{}, fmt.Errorf("address %q has a bad port; use a number up to 65535", text)
	}
	if ip, err := netip.ParseAddr(host); err == nil && hostNamePattern.MatchString(ip.Zone()) {
		return address{ip.Unmap().String(), uint16(port)}, nil
	}
	if !hostNamePattern.MatchString(host) {
		return address{}, fmt.Errorf("address %q has a bad host; use a DNS name or an IP address", text)
	}
	return address{strings.ToLower(host), uint16(port)}, nil
}

func parseDialAddress(text string) (string, error) {
	addr, err := parseAddress(text)
	if err != nil {
		return "", err
	}
	if addr.host == "" || addr.port == 0 {
		return "", fmt.Errorf("address %q cannot be dialled; give both a host and a port, like 127.0.0.1:7420", strings.TrimSpace(text))
	}
	return addr.String(), nil
}

// ParseAddresses normalizes a list of dial addresses. An entry may hold several addresses, separated by
// commas or newlines, with surrounding spaces and in any case. It drops empty and duplicate addresses, and
// preserves the order.
func ParseAddresses(list []string) ([]string, error) { return parseAddressList(list, parseDialAddress) }

// ParseGatewayAddresses is ParseAddresses for a client's own list of gateways, which may include unix://PATH.
func ParseGatewayAddresses(list []string) ([]string, error) {
	return parseAddressList(list, parseGatewayAddress)
}

func parseAddressList(list []string, parse func(string) (string, error)) ([]string, error) {
	var addrs []string
	for text := range strings.FieldsFuncSeq(strings.Join(list, ","), func(r rune) bool { return r == ',' || r == '\n' }) {
		if strings.TrimSpace(text) == "" {
			continue
		}
		addr, err := parse(text)
		if err != nil {
			return nil, err
		}
		if !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs, nil
}

// GetAdvertisedAddress returns the address at which peers reach a listener: advertise if it is set, and
// otherwise bound. If advertise has no port or port 0, it uses bound's port.
func GetAdvertisedAddress(bound net.Addr, advertise string) (string, error) {
	local, err := parseAddress(bound.String())
	if err != nil {
		return "", err
	}
	advertise = strings.TrimSpace(advertise)
	if advertise == "" {
		if local.isWildcard() {
			return "", fmt.Errorf("%s is a wildcard address, which peers cannot dial; listen on one address, or set this listener's --advertise flag", local)
		}
		return local.String(), nil
	}
	if host := strings.Trim(advertise, "[]"); !strings.Contains(host, ":") || net.ParseIP(host) != nil {
		advertise = net.JoinHostPort(host, "0")
	}
	advertised, err := parseAddress(advertise)
	if err != nil {
		return "", err
	}
	if advertised.port == 0 {
		advertised.port = local.port
	}
	if advertised.isWildcard() {
		return "", fmt.Errorf("cannot advertise %s; name a host that others can reach", advertised)
	}
	return advertised.String(), nil
}

// IsLoopback reports whether addr, with or without a port, is a loopback IP address or localhost.
// It does not resolve other names.
func IsLoopback(addr string) bool {
	host, _, err := net.SplitHostPort(addr)
	if err != nil {
		host = strings.Trim(addr, "[]")
	}
	return strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()
}
