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

	"monarch_rdma/internal/replica"
	"monarch_rdma/internal/route"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/pkg/verbs"
)

// Manager is a process's end of every transfer: it owns buffers and holds
// connections. One is enough, and it is safe for concurrent use. It listens
// from its first buffer on, and connects to an owner on first use.
type Manager struct {
	settings     atomic.Pointer[Settings]
	verbsOptions atomic.Pointer[verbs.Options] // replaced only when they change
	verbs        *verbs.Host
	router       route.Router
	transfers    transfer.Registry
	replicas     replica.Stats
	links        sync.Map                  // wire.Instance to *ownerLink
	lastLink     atomic.Pointer[ownerLink] // spares a look-up when one owner is used again and again
	seed         uint32                    // decides which of a shard's replicas it reads

	mu              sync.Mutex // serialises Configure, opening the server, and Close
	server          atomic.Pointer[server]
	encryptionFixed bool // by the first listener or link
}

// NewManager returns a manager that has opened nothing yet. The MONARCH_ variables win
// over the settings. One that cannot work is an error, and an unknown one is logged.
func NewManager(settings Settings) (*Manager, error) {
	m := &Manager{seed: rand.Uint32()}
	m.transfers.Trouble = m.trouble
	m.wireRoutes()
	if err := m.Configure(settings); err != nil {
		return m, err
	}
	m.settings.Load().warnOfStrayVariables()
	return m, nil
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
	if m.encryptionFixed && s.Encrypt != old.Encrypt {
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
	if old == nil || old.nccl != s.nccl {
		m.warnOfNCCL()
	}
	if s.Debug && (old == nil || !old.Debug) {
		for _, line := range m.Devices() {
			m.log(slog.LevelInfo, "%s", line)
		}
	}
	return nil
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
	m.transfers.Close()
	m.mu.Unlock()
	m.transfers.AbortAll()
	m.links.Range(func(_, l any) bool {
		l.(*ownerLink).close()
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
