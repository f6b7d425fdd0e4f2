package rdma

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/flight"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// routeOrder is the transports, best first.
var routeOrder = [...]wire.Routes{wire.Memory, wire.Verbs, wire.TCP}

// routes returns the transports that this process has and allows.
func (m *Manager) routes() wire.Routes { return m.settings.Load().routes() }

// peer is the routes to one owner.
type peer struct {
	*link.Peer
	manager *Manager
	dials   [len(routeOrder)]flight.Flight

	mu        sync.Mutex
	conns     [len(routeOrder)]transport.Conn
	refusals  [len(routeOrder)]error // why a route cannot serve this owner, for good
	announced wire.Routes
}

func newPeer(m *Manager, owner *wire.Owner) *peer {
	return &peer{Peer: link.NewPeer(owner), manager: m}
}

// choice is the state of choosing a route for some operations.
type choice struct {
	offers  wire.Routes // by the buffers' owner
	allowed wire.Routes // by this process, at the submit
	// setbacks has, for each route that these operations have to pass over, why.
	setbacks *[len(routeOrder)]error
}

// best returns the index of the best route not ruled out, or -1; and its
// connection, if that is ready.
func (p *peer) best(c choice) (index int, conn transport.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, route := range routeOrder {
		if c.offers&c.allowed&route == 0 || p.refusals[i] != nil || c.setbacks != nil && c.setbacks[i] != nil {
			continue
		}
		if conn = p.conns[i]; conn == nil || conn.Broken() || p.announced&route == 0 || !p.Fenced() {
			conn = nil
		}
		return i, conn
	}
	return -1, nil
}

// connect is best, doing whatever it takes to have a connection.
func (p *peer) connect(ctx context.Context, c choice) (int, transport.Conn, error) {
	for {
		if err := p.Fence(ctx); err != nil {
			return -1, nil, err
		}
		index, conn := p.best(c)
		switch {
		case conn != nil:
			return index, conn, nil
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
		p.mu.Unlock()
		conn, err := p.manager.dialers[index](ctx, p.Peer)
		if err != nil && fault.KindOf(err) != fault.Unavailable {
			return err
		}
		p.mu.Lock()
		switch {
		case err != nil:
			p.refusals[index] = err
			p.mu.Unlock()
			return nil
		case p.manager.closed.Load():
			p.mu.Unlock()
			conn.Close()
			return fault.ErrClosed
		case usable(): // an abandoned dial got there first
			defer conn.Close()
		default:
			p.conns[index] = conn
		}
	}
	first := p.announced&routeOrder[index] == 0
	p.announced |= routeOrder[index]
	p.mu.Unlock()
	if first {
		p.announce(index, c)
	}
	return nil
}

// announce logs a route's first use. It is a warning if a better route failed
// that both sides had, and that could have been expected to work.
func (p *peer) announce(index int, c choice) {
	if index == 0 {
		p.manager.log(slog.LevelInfo, "using memory to reach %s: it is on this host", p.Owner)
		return
	}
	level, expected := slog.LevelInfo, c.offers&c.allowed&(routeOrder[index]-1)
	if !p.SameHost() {
		expected &^= wire.Memory
	}
	if expected != 0 {
		level = slog.LevelWarn
	}
	p.manager.log(level, "using %s to reach %s (%s)", routeOrder[index], p.Owner, p.reasons(c, index))
}

// reasons says why each of the first count routes was passed over.
func (p *peer) reasons(c choice, count int) string {
	p.mu.Lock()
	refusals := p.refusals
	p.mu.Unlock()
	var reasons []string
	for i, route := range routeOrder[:count] {
		var why error
		switch {
		case c.allowed&route == 0:
			why = errors.New("this process " + lacks[route])
		case c.offers&route == 0:
			why = errors.New("the owner " + lacks[route])
		case refusals[i] != nil:
			why = refusals[i]
		case c.setbacks != nil:
			why = c.setbacks[i]
		}
		if why != nil {
			reasons = append(reasons, fmt.Sprintf("%s: %v", route, why))
		}
	}
	return strings.Join(reasons, "; ")
}

var lacks = map[wire.Routes]string{
	wire.Memory: "has it off (rdma_disable_memory_transport)",
	wire.Verbs:  "has no RDMA device, or has it off (rdma_disable_ibverbs)",
	wire.TCP:    "has it off (rdma_allow_tcp_fallback)",
}

func (p *peer) close() {
	p.mu.Lock()
	conns := p.conns
	clear(p.conns[:])
	p.mu.Unlock()
	for _, conn := range conns {
		if conn != nil {
			conn.Close()
		}
	}
	p.Close()
}

// Transport names the route from this process to a buffer: "memory", "ibverbs"
// or "tcp". It connects if it must.
func (m *Manager) Transport(ctx context.Context, b Buffer) (string, error) {
	if b.handle.Owner == nil {
		return "", errZeroBuffer
	}
	index, _, err := m.peer(b.handle.Owner).connect(ctx, choice{offers: b.handle.Offers, allowed: m.routes()})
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
