package rdma

import (
	"context"
	"time"

	"monarch_rdma/internal/atomics"
	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/inbox"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/once"
	"monarch_rdma/internal/plan"
	"monarch_rdma/internal/route"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// ownerLink is all of a manager's connections to one owner.
type ownerLink struct {
	*link.Peer
	blocks       *plan.Owner
	atomics      *atomics.Client
	messages     *inbox.Client
	serials      *once.Serials
	models       *session.Client
	blockService *link.Client
}

// newLink connects nothing yet. With quiet, its choices of route are not logged.
func (m *Manager) newLink(owner *wire.Owner, quiet bool) *ownerLink {
	peer := link.NewPeer(owner, m.settings.Load().Encrypt)
	blocks := plan.NewOwner(peer, &m.router, &m.transfers, quiet)
	ownCounters := func() *counter.Server {
		if s := m.server.Load(); s.is(owner) {
			return s.counters
		}
		return nil
	}
	ownInboxes := func() *inbox.Server {
		if s := m.server.Load(); s.is(owner) {
			return s.inboxes
		}
		return nil
	}
	serials := new(once.Serials)
	return &ownerLink{
		peer, blocks, atomics.NewClient(blocks.Routes, m.atomicPaths, ownCounters),
		inbox.NewClient(peer, serials, m.atomicPaths, ownInboxes), serials,
		session.NewClient(peer), link.NewClient(peer, wire.BlockService, wire.MaxBlockReply),
	}
}

func (l *ownerLink) close() {
	l.blocks.Close()
	l.atomics.Close()
	l.messages.Close()
	l.models.Close()
	l.blockService.Close()
	l.Close()
}

// link returns the link to an owner, which learns any new addresses that this handle has.
func (m *Manager) link(owner *wire.Owner) *ownerLink {
	l := m.lastLink.Load()
	if l == nil || l.Owner.Instance != owner.Instance {
		l = m.findLink(owner)
		m.lastLink.Store(l)
	}
	l.Learn(owner)
	return l
}

func (m *Manager) findLink(owner *wire.Owner) *ownerLink {
	l, ok := m.links.Load(owner.Instance)
	if !ok {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.encryptionFixed = true
		l, _ = m.links.LoadOrStore(owner.Instance, m.newLink(owner, false))
	}
	return l.(*ownerLink)
}

// trouble says why an owner has not been reached lately, or returns nil.
func (m *Manager) trouble(owner *wire.Owner) error {
	if l, ok := m.links.Load(owner.Instance); ok {
		return l.(*ownerLink).Trouble()
	}
	return nil
}

// Transport names the route from this process to a buffer: "memory", "ibverbs"
// or "tcp". It connects if it must. For a buffer on a GPU, the route is from the
// first GPU that this process has opened, if there is one.
func (m *Manager) Transport(ctx context.Context, b Buffer) (string, error) {
	if b.handle.Owner == nil {
		return "", errZeroBuffer
	}
	chosen, err := m.route(ctx, &b.handle)
	if err != nil {
		return "", err
	}
	return chosen.String(), nil
}

func (m *Manager) route(ctx context.Context, h *wire.Handle) (wire.Routes, error) {
	hosts, c := m.link(h.Owner).blocks.Routes, route.Choice{Offers: h.Offers, Allowed: m.routes()}
	table := hosts
	if h.GPU != 0 {
		table = hosts.Between(transport.GPUs{Local: cuda.First().Number(), Remote: h.GPU})
	}
	chosen, _, err := table.Connect(ctx, c)
	if chosen == wire.Staged { // whose copies go between the hosts
		chosen, _, err = hosts.Connect(ctx, c)
	}
	return chosen, err
}

// StartConnect makes ready the route to a buffer, so that a first transfer
// need not.
func (m *Manager) StartConnect(b Buffer, timeout time.Duration) (*Transfer, error) {
	if b.handle.Owner == nil {
		return nil, errZeroBuffer
	}
	return m.perform("connect", b.handle.Owner, timeout, func(ctx context.Context) (int64, error) {
		_, err := m.Transport(ctx, b)
		return 0, err
	})
}
