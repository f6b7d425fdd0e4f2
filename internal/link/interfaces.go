package link

import (
	"net"
	"net/netip"
	"slices"
)

// hostAddress is one address of one of this host's interfaces.
type hostAddress struct {
	device string
	ip     netip.Addr
	up     bool
}

// hostAddresses lists this host's addresses, IPv4 first. Link-local IPv6 is left
// out: its zone means nothing elsewhere.
func hostAddresses() (all []hostAddress, err error) {
	devices, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	for _, device := range devices {
		addresses, err := device.Addrs()
		if err != nil {
			return nil, err
		}
		for _, address := range addresses {
			prefix, err := netip.ParsePrefix(address.String())
			if ip := prefix.Addr(); err == nil && (ip.Is4() || !ip.IsLinkLocalUnicast()) {
				all = append(all, hostAddress{device.Name, ip, device.Flags&net.FlagUp != 0})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b hostAddress) int { return a.ip.BitLen() - b.ip.BitLen() })
	return all, nil
}
