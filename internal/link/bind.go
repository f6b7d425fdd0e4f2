package link

import (
	"errors"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/wire"
)

// Binding says where to listen and what to advertise. The zero value is any
// free port on every interface.
type Binding struct {
	Host                string // as [parseSelector] reads it
	FirstPort, LastPort uint16
	Encrypt             bool   // refuse plaintext over TCP
	Advertise           string // host or host:port, in place of the addresses bound

	// Warn, if set, hears of an address that cannot be listened on, while others can.
	Warn func(error)
}

// ParseBinding checks the three settings as far as it can without a network.
func ParseBinding(host, ports, advertise string) (Binding, error) {
	b := Binding{Host: host, Advertise: advertise}
	if _, err := parseSelector(host); err != nil {
		return b, err
	}
	if err := checkAdvertised(advertise); err != nil {
		return b, fault.Errorf(fault.Invalid, "rdma_advertise_host cannot be %q: %w", advertise, err)
	}
	if ports == "" {
		return b, nil
	}
	from, to, isRange := strings.Cut(ports, "-")
	if !isRange {
		to = from
	}
	first, last := parsePort(from), parsePort(to)
	if first < 0 || last < first || first == 0 && isRange {
		return b, fault.Errorf(fault.Invalid, "rdma_port cannot be %q: expected a port, or a range such as 7000-7099", ports)
	}
	b.FirstPort, b.LastPort = uint16(first), uint16(last)
	return b, nil
}

// checkAdvertised says why no holder could dial the text, if that is so.
func checkAdvertised(text string) error {
	if text == "" {
		return nil
	}
	host, port, err := net.SplitHostPort(withPort(text, 1))
	ip, notIP := netip.ParseAddr(host)
	switch {
	case strings.ContainsAny(text, "${}"):
		return errors.New("it holds a variable that was not expanded")
	case err != nil, parsePort(port) <= 0, !printable(text), len(text) > wire.MaxText-len("[]:65535"), notIP != nil && !isHostName(host):
		return errors.New("expected one address or host name, with a port or without")
	case ip.Unmap().IsUnspecified():
		return errors.New("no other host can dial that. Leave it unset to advertise every interface")
	case isGroup(ip):
		return errGroup
	}
	return nil
}

var errGroup = errors.New("TCP cannot use a multicast or broadcast address")

func isGroup(ip netip.Addr) bool {
	return ip.IsMulticast() || ip.Unmap() == netip.AddrFrom4([4]byte{255, 255, 255, 255})
}

// isHostName is false for a port or a mistyped IPv4 address, and for what a script
// prints in place of a value that it lacks.
func isHostName(text string) bool {
	labels, _ := regexp.MatchString(`^[\w-]+(\.[\w-]+)*\.?$`, text)
	numbers, _ := regexp.MatchString(`^\d{1,5}(\.\d+)*$`, text) // a container's name may be twelve digits
	return labels && !numbers && !slices.Contains([]string{"none", "null", "nil", "undefined", "true", "false"}, strings.ToLower(text))
}

func printable(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' })
}

func withPort(host string, port uint16) string {
	if _, _, err := net.SplitHostPort(host); err == nil {
		return host
	}
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(int(port)))
}

func parsePort(text string) int {
	port, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16)
	if err != nil {
		return -1
	}
	return int(port)
}
