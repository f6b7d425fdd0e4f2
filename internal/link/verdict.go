package link

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/fd"
)

// ErrGone is wrapped by an error that shows the owner to have exited. A drop
// succeeds on it, so only a reset or another process at the owner's address
// counts: never silence, nor an ICMP error.
var ErrGone = errors.New("it has exited")

// explain turns the attempts of a failed dial into one error, and says whether it is final.
func (p *Peer) explain(attempts []*attempt) (final bool, err error) {
	var reasons []string
	var interrupted, silent, refused bool
	for _, a := range attempts {
		if fault.KindOf(a.err) == fault.Unavailable { // the owner itself said no
			return true, a.err
		}
		if fd.Exhausted(a.err) {
			return true, fault.Errorf(fault.Failed, "cannot connect to %s: %w", p.Owner, a.err)
		}
		reasons = append(reasons, a.String())
		interrupted = interrupted || a.interrupted()
		silent = silent || !a.absent() && !noRoute(a.err)
		refused = refused || a.absent() && !a.leadsHere()
	}
	if len(attempts) == 0 {
		reasons = []string{"it advertises no address"}
	}
	tried := strings.Join(reasons, "; ")
	p.mu.Lock()
	reached := p.reached
	p.mu.Unlock()
	switch {
	case len(attempts) > 0 && attempts[0].likely && attempts[0].absent() && !p.mayBeOnAClone(attempts):
		return true, fault.Errorf(fault.Unreachable, "cannot reach %s: %w (%s)", p.Owner, ErrGone, tried)
	case refused && !silent:
		return true, fault.Errorf(fault.Unreachable,
			"cannot reach %s: %s. Either %w, or it runs behind NAT and needs rdma_advertise_host", p.Owner, tried, ErrGone)
	}
	return !reached && !interrupted, fault.Errorf(fault.Unreachable,
		"cannot reach %s: %s. Check rdma_host and rdma_port there against the firewall; behind NAT, set rdma_advertise_host", p.Owner, tried)
}

// mayBeOnAClone reports whether an owner that is missing from this machine may be
// alive on another with the same site: it has never been met here, and an address
// of its that leads elsewhere has not denied it.
func (p *Peer) mayBeOnAClone(attempts []*attempt) bool {
	p.mu.Lock()
	metHere := p.metHere
	p.mu.Unlock()
	return !metHere && p.SameSite() && attempts[0].leadsHere() &&
		slices.ContainsFunc(attempts, func(a *attempt) bool { return !a.absent() && !a.leadsHere() })
}

// isOurs reports whether a connection to ip stays on this host.
func isOurs(ip netip.Addr) bool {
	if ip.IsLoopback() || ip.IsUnspecified() {
		return true
	}
	all, _ := hostAddresses()
	return slices.ContainsFunc(all, func(a hostAddress) bool { return a.ip == ip })
}
