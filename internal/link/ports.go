package link

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/wire"
)

// tcpPorts is a listener's TCP sockets, and the description of them that goes into
// handles. Both follow this host's addresses as they change.
//
// No socket is closed before the listener is, even if its address goes: should the
// address return, holders would take the reset as proof that the owner had exited.
type tcpPorts struct {
	owner atomic.Pointer[wire.Owner]

	changes   *sock.Socket // nil if there is nothing to follow
	stop      context.CancelFunc
	following sync.WaitGroup

	// Once start has returned, these belong to the goroutine that follows changes.
	binding  Binding
	selector *selector
	sockets  []*sock.Socket
	bound    map[netip.Addr]netip.AddrPort // by the address asked for
	port     uint16                        // the first socket's
	seenUp   map[netip.Addr]bool
	warned   map[netip.Addr]bool
}

// start listens, and passes each socket to serve, now and as addresses appear.
func (p *tcpPorts) start(b Binding, owner *wire.Owner, serve func(*sock.Socket)) (err error) {
	if p.selector, err = parseSelector(b.Host); err != nil {
		return err
	}
	if err := checkNotInterface(b.Advertise); err != nil {
		return err
	}
	p.binding, p.bound, p.warned = b, map[netip.Addr]netip.AddrPort{}, map[netip.Addr]bool{}
	p.owner.Store(owner)
	// A sandbox may forbid netlink, and with it both of these. Its own host can still connect.
	if !p.selector.fixed() {
		p.changes, _ = sock.WatchInterfaces() // first, so that no change is missed
	}
	all, _ := hostAddresses()
	var ctx context.Context
	ctx, p.stop = context.WithCancel(context.Background())
	if err := p.update(ctx, all, serve); len(p.sockets) == 0 {
		return err
	}
	if p.changes != nil {
		p.following.Add(1)
		panics.Go(func() {
			defer p.following.Done()
			p.follow(ctx, serve)
		})
	}
	return nil
}

func (p *tcpPorts) close() {
	if p.stop != nil {
		p.stop()
	}
	if p.changes != nil {
		p.changes.Close()
	}
	p.following.Wait()
	for _, s := range p.sockets {
		s.Close()
	}
}

// follow sleeps until the kernel announces a change.
func (p *tcpPorts) follow(ctx context.Context, serve func(*sock.Socket)) {
	for p.changes.AwaitChange() == nil {
		start := time.Now()
		all, err := hostAddresses()
		for ; err != nil; all, err = hostAddresses() { // out of descriptors, most likely
			if Pause(ctx, time.Second) != nil {
				return
			}
		}
		// Another of the program's threads may have opened the listener from a namespace of its own.
		if Here().Network == p.owner.Load().Site.Network {
			_ = p.update(ctx, all, serve) // update logs its own failures
		}
		// Where containers come and go all the time, this must not take a core.
		_ = Pause(ctx, min(20*time.Since(start), 2*time.Second))
	}
}

// update listens on each chosen address, and describes the result. If there is none,
// it keeps the last description, as those addresses may come back, and says why.
func (p *tcpPorts) update(ctx context.Context, all []hostAddress, serve func(*sock.Socket)) (err error) {
	// An address outlasts its link going down, so that handles made meanwhile work afterwards.
	all = slices.DeleteFunc(all, func(a hostAddress) bool { return !a.up && !p.seenUp[a.ip] })
	p.seenUp = map[netip.Addr]bool{}
	for _, a := range all {
		p.seenUp[a.ip] = true
	}
	failures := map[netip.Addr]error{}
	var listening []netip.AddrPort
	for _, ip := range p.selector.choose(ctx, all) {
		if !p.bound[ip].IsValid() {
			if err = p.listen(ip, serve); err != nil {
				failures[ip] = err
				continue
			}
		}
		if !slices.Contains(listening, p.bound[ip]) {
			listening = append(listening, p.bound[ip])
		}
	}
	if len(p.sockets) > 0 { // otherwise the caller gets the error
		p.warn(failures)
	}
	switch {
	case len(listening) > 0:
		p.describe(listening, all)
		return nil
	case err != nil:
		return err
	}
	var have []string
	for _, a := range all {
		have = append(have, a.device+" "+a.ip.String())
	}
	return fault.Errorf(fault.Invalid, "rdma_host %q matches no address of this host, which has: %s", p.binding.Host, strings.Join(have, ", "))
}

// warn reports each address once, unless it is only not ready, as a new IPv6 address
// is not. The kernel announces when it is.
func (p *tcpPorts) warn(failures map[netip.Addr]error) {
	for ip, err := range failures {
		if p.binding.Warn != nil && !p.warned[ip] && !errors.Is(err, unix.EADDRNOTAVAIL) {
			p.warned[ip] = true
			p.binding.Warn(err)
		}
	}
}

// listen opens a socket at ip, on the same port as the others if that is free.
func (p *tcpPorts) listen(ip netip.Addr, serve func(*sock.Socket)) error {
	b, at := &p.binding, ip
	s, port, err := sock.Listen(sock.Address{IP: netip.AddrPortFrom(at, max(p.port, b.FirstPort))})
	if ip == netip.IPv6Unspecified() && errors.Is(err, unix.EAFNOSUPPORT) {
		at, err = netip.IPv4Unspecified(), unix.EADDRINUSE // so that the loop tries it
	}
	for want := int(b.FirstPort); want <= int(b.LastPort) && errors.Is(err, unix.EADDRINUSE); want++ {
		s, port, err = sock.Listen(sock.Address{IP: netip.AddrPortFrom(at, uint16(want))})
	}
	if err != nil {
		ports := fmt.Sprintf("port %d", b.FirstPort)
		if b.LastPort != b.FirstPort {
			ports = fmt.Sprintf("ports %d-%d", b.FirstPort, b.LastPort)
		}
		return fault.Errorf(fault.Failed, "cannot listen on %s, %s: %w (see rdma_host and rdma_port)", at, ports, err)
	}
	if len(p.sockets) == 0 {
		p.port = port
	}
	p.sockets, p.bound[ip] = append(p.sockets, s), netip.AddrPortFrom(at, port)
	serve(s)
	return nil
}

// describe publishes a new Owner, if the addresses have changed.
func (p *tcpPorts) describe(listening []netip.AddrPort, all []hostAddress) {
	isLoopback := func(a netip.AddrPort) bool { return a.Addr().IsLoopback() }
	local := listening[max(slices.IndexFunc(listening, isLoopback), 0)]
	public := slices.DeleteFunc(slices.Clone(listening), isLoopback)
	if wildcard := local; wildcard.Addr().IsUnspecified() {
		local, public = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), wildcard.Port()), nil
		for _, a := range all {
			if !a.ip.IsLoopback() && (a.ip.Is4() || wildcard.Addr().Is6()) {
				public = append(public, netip.AddrPortFrom(a.ip, wildcard.Port()))
			}
		}
	} else if len(public) == 0 {
		public = listening
	}

	old := p.owner.Load()
	owner := *old
	owner.Local, owner.Addresses = local.String(), nil
	for _, address := range public[:min(len(public), wire.MaxAddresses)] {
		owner.Addresses = append(owner.Addresses, address.String())
	}
	if p.binding.Advertise != "" {
		owner.Addresses = []string{withPort(p.binding.Advertise, p.port)}
	}
	if owner.Local != old.Local || !slices.Equal(owner.Addresses, old.Addresses) {
		p.owner.Store(&owner)
	}
}

// checkNotInterface refuses an rdma_advertise_host that was meant for rdma_host.
func checkNotInterface(advertise string) error {
	if _, err := net.InterfaceByName(advertise); err != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if _, err := lookup(ctx, advertise); err == nil {
		return nil
	}
	return fault.Errorf(fault.Invalid, "rdma_advertise_host cannot be %q: that is an interface, which rdma_host takes", advertise)
}
