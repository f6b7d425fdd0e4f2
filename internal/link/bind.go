package link

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/wire"
)

// Binding says where to listen and what to advertise. The zero value is any
// free port on every interface.
type Binding struct {
	Host                string // an address, an interface, a subnet or a name
	FirstPort, LastPort uint16
	Encrypt             bool   // refuse plaintext over TCP
	Advertise           string // host or host:port, in place of the addresses bound
}

// bind opens the TCP sockets, and writes their addresses into l.owner.
func (l *Listener) bind(b Binding) error {
	ips, err := b.resolve()
	if err != nil {
		return err
	}
	var bound []netip.AddrPort
	for _, ip := range ips {
		s, port, failure := b.listen(ip)
		if failure != nil {
			err = failure
			continue
		}
		l.doors = append(l.doors, s)
		bound = append(bound, netip.AddrPortFrom(ip, port))
	}
	if len(bound) == 0 {
		return err
	}
	local := bound[0]
	if local.Addr().IsUnspecified() {
		bound = everyInterface(local)
		local = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), local.Port())
	}
	l.owner.Local = local.String()
	if b.Advertise != "" {
		l.owner.Addresses = []string{withPort(b.Advertise, local.Port())}
		return nil
	}
	for _, address := range bound[:min(len(bound), wire.MaxAddresses)] {
		l.owner.Addresses = append(l.owner.Addresses, address.String())
	}
	return nil
}

func (b Binding) listen(ip netip.Addr) (s *sock.Socket, port uint16, err error) {
	for want := int(b.FirstPort); want <= int(b.LastPort); want++ {
		s, port, err = sock.Listen(sock.Address{IP: netip.AddrPortFrom(ip, uint16(want))})
		if ip == netip.IPv6Unspecified() && errors.Is(err, unix.EAFNOSUPPORT) {
			return b.listen(netip.IPv4Unspecified())
		}
		if !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	if err == nil {
		return s, port, nil
	}
	ports := fmt.Sprintf("port %d", b.FirstPort)
	if b.LastPort != b.FirstPort {
		ports = fmt.Sprintf("ports %d-%d", b.FirstPort, b.LastPort)
	}
	return nil, 0, fault.Errorf(fault.Failed, "cannot listen on %s, %s: %w (see rdma_host and rdma_port)", ip, ports, err)
}

// resolve returns the addresses that Host stands for.
func (b Binding) resolve() ([]netip.Addr, error) {
	if b.Host == "" {
		return []netip.Addr{netip.IPv6Unspecified()}, nil
	}
	if ip, err := netip.ParseAddr(strings.Trim(b.Host, "[]")); err == nil {
		return []netip.Addr{ip.Unmap()}, nil
	}
	subnet, _ := netip.ParsePrefix(b.Host)
	ips := interfaceAddresses(func(device string, ip netip.Addr) bool { return device == b.Host || subnet.Contains(ip) })
	if _, err := net.InterfaceByName(b.Host); err != nil && !subnet.IsValid() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		ips, _ = lookup(ctx, b.Host)
	}
	if len(ips) == 0 {
		var have []string
		interfaceAddresses(func(device string, ip netip.Addr) bool {
			have = append(have, device+" "+ip.String())
			return false
		})
		return nil, fault.Errorf(fault.Invalid, "rdma_host %q matches no address of this host, which has: %s", b.Host, strings.Join(have, ", "))
	}
	return ips, nil
}

func lookup(ctx context.Context, host string) ([]netip.Addr, error) {
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for i, ip := range ips {
		ips[i] = ip.Unmap()
	}
	return ips, err
}

// everyInterface returns the addresses at which other hosts may find a wildcard.
func everyInterface(wildcard netip.AddrPort) (addresses []netip.AddrPort) {
	for _, ip := range interfaceAddresses(func(_ string, ip netip.Addr) bool {
		return !ip.IsLoopback() && (ip.Is4() || wildcard.Addr().Is6())
	}) {
		addresses = append(addresses, netip.AddrPortFrom(ip, wildcard.Port()))
	}
	return addresses
}

// interfaceAddresses lists the wanted addresses of the interfaces that are up,
// IPv4 first. Link-local IPv6 is left out: its zone means nothing elsewhere.
func interfaceAddresses(want func(device string, ip netip.Addr) bool) (ips []netip.Addr) {
	devices, _ := net.Interfaces()
	for _, device := range devices {
		if device.Flags&net.FlagUp == 0 {
			continue
		}
		addresses, _ := device.Addrs()
		for _, address := range addresses {
			prefix, err := netip.ParsePrefix(address.String())
			if ip := prefix.Addr(); err == nil && (ip.Is4() || !ip.IsLinkLocalUnicast()) && want(device.Name, ip) {
				ips = append(ips, ip)
			}
		}
	}
	slices.SortStableFunc(ips, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	return ips
}

func withPort(host string, port uint16) string {
	if _, _, err := net.SplitHostPort(host); err == nil {
		return host
	}
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(int(port)))
}

// ParseBinding checks the three settings as far as it can without a network.
func ParseBinding(host, ports, advertise string) (Binding, error) {
	b := Binding{Host: host, Advertise: advertise}
	if !plausibleHost(host) {
		return b, fault.Errorf(fault.Invalid, "rdma_host cannot be %q: expected an address, an interface name or a subnet", host)
	}
	if _, port, err := net.SplitHostPort(withPort(advertise, 1)); err != nil || !plausibleHost(advertise) || parsePort(port) <= 0 {
		return b, fault.Errorf(fault.Invalid, "rdma_advertise_host cannot be %q: expected a host or host:port", advertise)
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

// plausibleHost leaves room for a port within a handle's limit on an address.
func plausibleHost(host string) bool {
	return len(host) <= wire.MaxText-len("[]:65535") && !strings.ContainsFunc(host, func(r rune) bool { return r <= ' ' || r > '~' })
}

func parsePort(text string) int {
	port, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16)
	if err != nil {
		return -1
	}
	return int(port)
}
