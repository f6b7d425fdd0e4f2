package rdma

import (
	"cmp"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/ipc"
	"monarch_rdma/pkg/shm"
	"monarch_rdma/pkg/tcp"
	"monarch_rdma/pkg/verbs"
)

// wireRoutes gives the router this manager's transports and settings.
func (m *Manager) wireRoutes() {
	m.verbs = verbs.NewHost(m.verbsOptions.Load)
	m.verbs.Log, m.verbs.HasFallback = m.log, func() bool { return !m.settings.Load().DisableTCPFallback }
	mapping, copying := shm.NewDialers()
	betweenHosts := map[wire.Routes]transport.Dialer{
		wire.Mapped: mapping, wire.Memory: copying, wire.Relay: tcp.NewRelayDialer(), wire.TCP: tcp.NewDialer(m.tcpOptions),
	}
	r := &m.router
	r.Dialer = func(route wire.Routes, gpus transport.GPUs) transport.Dialer {
		switch route {
		case wire.IPC:
			return ipc.NewDialer(gpus)
		case wire.Verbs:
			return verbs.NewDialer(m.verbs, gpus)
		}
		return betweenHosts[route]
	}
	r.Allowed, r.Closed, r.Log = m.routes, m.transfers.Closed, m.logWith
	r.HugePages = m.hugePages
	r.Verbs, r.VerbsOptions = m.verbs, m.verbsOptions.Load
	r.VerbsDisabled = func() bool { return m.settings.Load().DisableIbverbs }
}

func (m *Manager) hugePages() bool { return !m.settings.Load().DisableHugePages }

func (m *Manager) tcpOptions() tcp.Options {
	s := m.settings.Load()
	return tcp.Options{Streams: s.TCPParallelism, MaxChunk: uint64(min(cmp.Or(s.MaxChunkSizeMB, defaultChunkMB), 1<<20)) << 20}
}

// routes returns the transports that this process has and allows.
func (m *Manager) routes() (routes wire.Routes) {
	s := m.settings.Load()
	if !s.DisableMemoryTransport {
		routes |= wire.SameHost
	}
	if !s.DisableIbverbs && !s.Encrypt && m.verbs.Available() {
		routes |= wire.Verbs
	}
	if !s.DisableTCPFallback {
		routes |= wire.TCP
	}
	return routes
}

// atomicPaths returns how atomics and messages may travel.
func (m *Manager) atomicPaths() link.Paths {
	if m.settings.Load().DisableMemoryTransport {
		return link.TCPPath
	}
	return link.AnyPath
}

// IbverbsAvailable reports whether this host has a usable RDMA device. While it has
// none, each call looks again.
func (m *Manager) IbverbsAvailable() bool { return m.verbs.AvailableNow() }

// Backend names the transport between hosts: "ibverbs", "tcp" or "none".
func (m *Manager) Backend() string {
	routes := m.routes()
	if routes&wire.Verbs != 0 {
		return wire.Verbs.String()
	}
	return (routes & wire.TCP).String()
}
