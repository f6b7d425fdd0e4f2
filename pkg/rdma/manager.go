package rdma

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/shm"
	"monarch_rdma/pkg/tcp"
	"monarch_rdma/pkg/verbs"
)

// Manager is a process's end of every transfer: it owns buffers and holds
// connections. One is enough, and it is safe for concurrent use. It listens
// from its first buffer on, and connects to an owner on first use.
type Manager struct {
	settings     atomic.Pointer[Settings]
	verbsOptions atomic.Pointer[verbs.Options] // replaced only when they change
	verbs        *verbs.Host
	dialers      *dialers
	peers        sync.Map // wire.Instance to *peer
	seed         uint32   // which of a tensor's replicas it reads
	closed       atomic.Bool
	counters     counters
	staged       [wire.Write + 1]atomic.Bool // by kind, whether that has been logged

	mu        sync.Mutex // serialises Configure, opening the server, and Close
	server    atomic.Pointer[server]
	committed bool // to encrypting or not, by a listener or a peer

	runningMu sync.Mutex
	running   map[*Transfer]struct{} // those that outlived their call
}

// NewManager returns a manager that has opened nothing yet. The MONARCH_ variables win
// over the settings. One that cannot work is an error, and an unknown one is logged.
func NewManager(settings Settings) (*Manager, error) {
	m := &Manager{seed: rand.Uint32(), running: map[*Transfer]struct{}{}}
	m.verbs = verbs.NewHost(m.verbsOptions.Load)
	mapping, copying := shm.NewDialers()
	m.dialers = newDialers(map[wire.Routes]transport.Dialer{
		wire.Mapped: mapping, wire.Memory: copying, wire.Verbs: verbs.NewDialer(m.verbs, transport.GPUs{}),
		wire.Relay: tcp.NewRelayDialer(), wire.TCP: tcp.NewDialer(m.tcpOptions),
	})
	if err := m.Configure(settings); err != nil {
		return m, err
	}
	m.settings.Load().warnOfStrayVariables()
	return m, nil
}

func (m *Manager) tcpOptions() tcp.Options {
	s := m.settings.Load()
	return tcp.Options{Streams: s.TCPParallelism, MaxChunk: uint64(min(cmp.Or(s.MaxChunkSizeMB, defaultChunkMB), 1<<20)) << 20}
}

// Settings returns the settings in force.
func (m *Manager) Settings() Settings { return *m.settings.Load() }

// Configure replaces the settings, from the next transfer and the next buffer
// on. It refuses a change that can no longer take effect. The MONARCH_ variables
// win, as in [NewManager].
func (m *Manager) Configure(s Settings) error {
	if err := s.obeyEnvironment(); err != nil {
		return err
	}
	if err := s.check(); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	old := m.settings.Load()
	if server := m.server.Load(); server != nil {
		for name, changed := range map[string]bool{
			"rdma_host": s.Host != old.Host, "rdma_port": s.Port != old.Port, "rdma_advertise_host": s.AdvertiseHost != old.AdvertiseHost,
		} {
			if changed {
				return invalid("%s can no longer take effect: this process is already listening at %s. Set it before the first buffer",
					name, server.listener.Owner().Local)
			}
		}
	}
	if m.committed && s.Encrypt != old.Encrypt {
		return invalid("rdma_encrypt can no longer take effect: set it before the first buffer and the first transfer")
	}
	options, _ := s.verbsOptions() // checked above
	if current := m.verbsOptions.Load(); current == nil || *current != options {
		if err := m.verbs.Check(&options); err != nil {
			return invalid("%w", err)
		}
		m.verbsOptions.Store(&options)
	}
	m.settings.Store(&s)
	if s.Debug && (old == nil || !old.Debug) {
		for _, line := range m.verbs.Describe() {
			m.log(slog.LevelInfo, "%s", line)
		}
	}
	return nil
}

// IbverbsAvailable reports whether this host has a usable RDMA device. While it has
// none, each call looks again.
func (m *Manager) IbverbsAvailable() bool { return m.verbs.AvailableNow() }

// Backend names the transport between hosts: "ibverbs", "tcp" or "none".
func (m *Manager) Backend() string {
	network := m.routes() & (wire.Verbs | wire.TCP)
	return (network & -network).String()
}

func (m *Manager) log(level slog.Level, format string, args ...any) {
	m.logWith(level, fmt.Sprintf(format, args...))
}

func (m *Manager) logWith(level slog.Level, message string, attrs ...slog.Attr) {
	m.settings.Load().log(level, message, attrs...)
}

func (s *Settings) log(level slog.Level, message string, attrs ...slog.Attr) {
	if s.Debug {
		fmt.Fprintln(os.Stderr, "monarch_rdma:", message)
	}
	cmp.Or(s.Logger, slog.Default()).LogAttrs(context.Background(), level, message, attrs...)
}

// Close ends every transfer, drops every buffer and closes every socket.
//
// If ctx ends before each buffer is known to be untouched, Close returns an
// error and leaves the listener open to find out. It can be called again.
func (m *Manager) Close(ctx context.Context) error {
	m.mu.Lock()
	m.closed.Store(true)
	m.mu.Unlock()
	for _, t := range m.runningTransfers() {
		t.abort(fault.ErrClosed)
		<-t.Done()
	}
	m.peers.Range(func(_, p any) bool {
		p.(*peer).close()
		return true
	})
	if server := m.server.Load(); server != nil {
		if err := server.close(ctx); err != nil {
			return err
		}
	}
	m.verbs.Close()
	return nil
}

func (m *Manager) runningTransfers() (running []*Transfer) {
	m.runningMu.Lock()
	defer m.runningMu.Unlock()
	for t := range m.running {
		running = append(running, t)
	}
	return running
}

// track lets Close find a transfer. It reports false if Close has begun.
func (m *Manager) track(t *Transfer) bool {
	m.runningMu.Lock()
	defer m.runningMu.Unlock()
	m.running[t] = struct{}{}
	return !m.closed.Load()
}

func (m *Manager) untrack(t *Transfer) {
	m.runningMu.Lock()
	defer m.runningMu.Unlock()
	delete(m.running, t)
}

func (m *Manager) peer(owner *wire.Owner) *peer {
	p, ok := m.peers.Load(owner.Instance)
	if !ok {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.committed = true
		p, _ = m.peers.LoadOrStore(owner.Instance, newPeer(m, owner))
	}
	p.(*peer).Learn(owner)
	return p.(*peer)
}
