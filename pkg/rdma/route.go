package rdma

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/flight"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/stage"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs"
)

// routeOrder is the transports, best first.
var routeOrder = [...]wire.Routes{wire.IPC, wire.Mapped, wire.Memory, wire.Verbs, wire.Relay, wire.TCP, wire.Staged}

// sameHost is the ways of what users know as the memory route.
const sameHost = wire.IPC | wire.Mapped | wire.Memory | wire.Relay

// routes returns the transports that this process has and allows.
func (m *Manager) routes() (routes wire.Routes) {
	s := m.settings.Load()
	if !s.DisableMemoryTransport {
		routes |= sameHost
	}
	if !s.DisableIbverbs && !s.Encrypt && m.verbs.Available() {
		routes |= wire.Verbs
	}
	if !s.DisableTCPFallback {
		routes |= wire.TCP
	}
	return routes
}

// paths returns how atomics may travel.
func (m *Manager) paths() link.Paths {
	if m.settings.Load().DisableMemoryTransport {
		return link.TCPPath
	}
	return link.AnyPath
}

// contact is what all transfers with one owner share.
type contact struct {
	*link.Peer
	manager  *Manager
	counters *counter.Client
	stages   *stage.Client
	models   *session.Client
	quiet    bool                     // its choices of route are not logged
	awaiting atomic.Pointer[Transfer] // the last to leave an errand
	adopter  *transport.Adopter
	byGPUs   sync.Map // transport.GPUs to *peer
}

// peer is the routes to one owner: between the two hosts' memory, or between
// two places of which one is a GPU.
type peer struct {
	*contact
	gpus    transport.GPUs
	dialers *dialers
	dials   [len(routeOrder)]flight.Flight
	glances backoff

	mu        sync.Mutex
	conns     [len(routeOrder)]transport.Conn
	refusals  [len(routeOrder)]refusal
	lastLine  string
	announced [len(routeOrder)][2]bool // its use as the best route, and as a detour
}

// dialers is in the order of the routes.
type dialers [len(routeOrder)]transport.Dialer

func newDialers(byRoute map[wire.Routes]transport.Dialer) *dialers {
	var all dialers
	for i, route := range routeOrder {
		all[i] = byRoute[route]
	}
	return &all
}

// refusal is why a route cannot serve this owner.
type refusal struct {
	err     error
	when    time.Time
	lasts   time.Duration // long enough that trying again costs under 1%
	options *verbs.Options
}

// refused reports whether a route is ruled out. The kernel does not change its
// mind about memory, but a fabric can be mended and a shortage can pass. The
// caller holds p.mu.
func (p *peer) refused(index int) bool {
	r := &p.refusals[index]
	if r.err == nil || routeOrder[index] != wire.Verbs && !errors.Is(r.err, link.ErrForNow) {
		return r.err != nil
	}
	return time.Since(r.when) < r.lasts && r.options == p.manager.verbsOptions.Load()
}

// pardon lifts the refusal of ibverbs for operations with no other route, if it
// has worked before or has not been tried since they began.
func (p *peer) pardon(began time.Time) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	index := slices.Index(routeOrder[:], wire.Verbs)
	r := &p.refusals[index]
	if r.err == nil || r.when.After(began) && !p.announced[index][0] {
		return false
	}
	*r = refusal{}
	return true
}

func newPeer(m *Manager, owner *wire.Owner) *peer {
	p := &peer{contact: &contact{Peer: link.NewPeer(owner, m.settings.Load().Encrypt), manager: m}, dialers: m.dialers}
	p.counters, p.stages = counter.NewClient(p.Peer, m.paths), stage.NewClient(p.Peer, p.move)
	p.models = session.NewClient(p.Peer)
	p.adopter = transport.NewAdopter(p.adopt)
	return p
}

// choice is the state of choosing a route for some operations.
type choice struct {
	offers  wire.Routes // by the buffers' owner
	allowed wire.Routes // by this process, at the submit
	// setbacks has, for each route that these operations have to pass over, why.
	setbacks *[len(routeOrder)]error
	retries  int
}

// without rules a route out.
func (c choice) without(index int, why error) choice {
	var setbacks [len(routeOrder)]error
	if c.setbacks != nil {
		setbacks = *c.setbacks
	}
	setbacks[index] = why
	return choice{offers: c.offers, allowed: c.allowed, setbacks: &setbacks}
}

// announcement returns whether this use of a route has been logged. The caller holds p.mu.
func (p *peer) announcement(index int, c choice) *bool {
	if c.setbacks != nil {
		return &p.announced[index][1]
	}
	return &p.announced[index][0]
}

// best returns the index of the best route not ruled out, or -1; and its
// connection, if that is ready.
func (p *peer) best(c choice) (index int, conn transport.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	open := p.narrow(c.offers & c.allowed)
	for i, route := range routeOrder {
		if open&route == 0 || p.refused(i) || c.setbacks != nil && c.setbacks[i] != nil {
			continue
		}
		if conn = p.conns[i]; conn == nil || conn.Broken() || !*p.announcement(i, c) || !p.Fenced() {
			conn = nil
		}
		return i, conn
	}
	return -1, nil
}

// connect is best, doing whatever it takes to have a connection.
func (p *peer) connect(ctx context.Context, c choice) (int, transport.Conn, error) {
	for began := time.Now(); ; {
		if err := p.Fence(ctx); err != nil {
			return -1, nil, err
		}
		index, conn := p.best(c)
		switch {
		case conn != nil:
			return index, conn, nil
		case index < 0 && c.offers&c.allowed&wire.Verbs != 0 && p.pardon(began):
			if err := link.Pause(ctx, 100*time.Millisecond); err != nil {
				return -1, nil, err
			}
			continue
		case index < 0:
			return -1, nil, fault.Errorf(fault.Unavailable, "RDMA is not available between this process and %s: %s",
				p.Owner, p.reasons(c, len(routeOrder)))
		}
		if err := p.dials[index].Do(ctx, func(ctx context.Context) error { return p.dial(ctx, index, c) }); err != nil {
			return -1, nil, err
		}
	}
}

// dial leaves the route either connected and announced, or refused.
func (p *peer) dial(ctx context.Context, index int, c choice) error {
	usable := func() bool { return p.conns[index] != nil && !p.conns[index].Broken() }
	p.mu.Lock()
	if !usable() {
		old, options := p.conns[index], p.manager.verbsOptions.Load()
		p.conns[index] = nil
		p.mu.Unlock()
		if old != nil {
			old.Close()
		}
		start := time.Now()
		conn, err := p.dialers[index](ctx, p.Peer)
		if err != nil && fault.KindOf(err) != fault.Unavailable {
			return err
		}
		p.mu.Lock()
		switch {
		case err != nil:
			p.refusals[index] = refusal{err, time.Now(), min(max(100*time.Since(start), 2*time.Second), verbs.Retry), options}
			if old != nil { // the fall from a route that worked is news
				clear(p.announced[index+1:])
			}
			p.mu.Unlock()
			return nil
		case p.manager.closed.Load():
			p.mu.Unlock()
			conn.Close()
			return fault.ErrClosed
		case usable(): // an abandoned dial got there first
			defer conn.Close()
		default:
			if p.refusals[index].err != nil { // so is the return
				clear(p.announced[index][:])
			}
			p.conns[index], p.refusals[index] = conn, refusal{}
		}
	}
	first := !*p.announcement(index, c)
	*p.announcement(index, c) = true
	p.mu.Unlock()
	if first && !p.quiet {
		p.announce(index, c)
	}
	return nil
}

func (p *peer) close() {
	p.byGPUs.Range(func(_, other any) bool {
		other.(*peer).disconnect()
		return true
	})
	p.disconnect()
	p.counters.Close()
	p.stages.Close()
	p.models.Close()
	p.Close()
}

func (p *peer) disconnect() {
	p.mu.Lock()
	conns := p.conns
	clear(p.conns[:])
	p.mu.Unlock()
	for _, conn := range conns {
		if conn != nil {
			conn.Close()
		}
	}
}

// Transport names the route from this process to a buffer: "memory", "ibverbs"
// or "tcp". It connects if it must. For a buffer on a GPU, the route is from the
// first GPU that this process has opened, if there is one.
func (m *Manager) Transport(ctx context.Context, b Buffer) (string, error) {
	if b.handle.Owner == nil {
		return "", errZeroBuffer
	}
	host, c := m.peer(b.handle.Owner), choice{offers: b.handle.Offers, allowed: m.routes()}
	p := host
	if b.handle.GPU != 0 {
		p = host.between(transport.GPUs{Local: cuda.First().Number(), Remote: b.handle.GPU})
	}
	index, _, err := p.connect(ctx, c)
	if err == nil && routeOrder[index] == wire.Staged {
		index, _, err = host.connect(ctx, c)
	}
	if err != nil {
		return "", err
	}
	return routeOrder[index].String(), nil
}

// StartConnect makes ready the route to a buffer, so that a first transfer
// need not.
func (m *Manager) StartConnect(b Buffer, timeout time.Duration) (*Transfer, error) {
	if b.handle.Owner == nil {
		return nil, errZeroBuffer
	}
	t, err := m.newTransfer(1, timeout)
	if err != nil {
		return nil, err
	}
	t.perform("connect", b.handle.Owner, func(ctx context.Context) error {
		_, err := m.Transport(ctx, b)
		return err
	})
	return t, nil
}
