package rdma

import (
	"context"
	"log/slog"
	"sync"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/inbox"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/once"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/replica"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/stage"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/ipc"
	"monarch_rdma/pkg/shm"
	"monarch_rdma/pkg/tcp"
	"monarch_rdma/pkg/verbs"
)

// server is a manager's side as an owner.
type server struct {
	regions  *region.Table
	listener *link.Listener
	counters *counter.Server
	inboxes  *inbox.Server
	stages   *stage.Server
	models   *session.Server
	blocks   *replica.Server
	routes   wire.Routes // those that it can serve
	closers  []func()
	closing  sync.Once

	exposing sync.RWMutex // shared by Expose, exclusive for setting closed
	closed   bool
}

// serve returns the server, which it opens on first use.
func (m *Manager) serve() (*server, error) {
	if s := m.server.Load(); s != nil {
		return s, nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.server.Load(); s != nil {
		return s, nil
	}
	if m.transfers.Closed() {
		return nil, fault.ErrClosed
	}
	binding, err := m.settings.Load().binding()
	if err != nil {
		return nil, err
	}

	s := &server{regions: region.NewTable()}
	s.counters = counter.NewServer(s.regions)
	notices := noticeServer{new(once.Record), s}
	s.inboxes = inbox.NewServer(s.regions, notices.Record)
	s.models = session.NewServer(s.regions, s.counters)
	s.blocks = replica.NewServer(s.regions, func() bool { return m.routes()&wire.TCP != 0 }, m.log)
	s.stages = stage.NewServer(s.regions, func() wire.Routes { return s.routes & m.routes() &^ (wire.Mapped | wire.IPC) })
	services := map[wire.Service]link.Service{
		wire.ControlService: link.Control(map[wire.Method]link.Handler{
			wire.DropMethod: s.answerDrop, wire.HoldersMethod: s.answerHolders, wire.WaitMethod: s.counters.AnswerWait,
			wire.RoomMethod: s.inboxes.AnswerRoom,
		}),
		wire.GateService:  s.models.GateService(),
		wire.StageService: s.stages.Service(),
	}
	add := func(route wire.Routes, id wire.Service, t exporter) {
		s.routes |= route
		s.regions.Export(t)
		services[id] = t.Service()
	}
	add(0, wire.CounterService, s.counters)
	add(0, wire.InboxService, s.inboxes)
	add(0, wire.ModelService, s.models)
	add(0, wire.BlockService, s.blocks)
	add(wire.TCP, wire.TCPService, tcp.NewServer(s.regions, wire.TCP, func() bool { return !m.settings.Load().DisableTCPFallback }, notices))
	add(wire.Relay, wire.RelayService, tcp.NewServer(s.regions, wire.Relay, func() bool { return true }, notices))
	add(wire.Verbs, wire.VerbsService, verbs.NewServer(m.verbs, s.regions, func() bool { return m.routes()&wire.Verbs != 0 }))
	add(wire.IPC, wire.IPCService, ipc.NewServer(s.regions))
	memory, memoryErr := shm.NewServer(m.hugePages)
	if memoryErr == nil {
		add(wire.Memory, wire.MemoryService, memory)
		s.closers = append(s.closers, memory.Close)
	}
	if mapped, err := shm.NewMappedServer(s.regions, m.hugePages); err == nil {
		add(wire.Mapped, wire.MappedService, mapped)
		s.closers = append(s.closers, mapped.Close)
	}
	if s.listener, err = link.Listen(binding, services); err != nil {
		s.free()
		return nil, err
	}
	if memoryErr != nil {
		m.log(slog.LevelWarn, "this process cannot offer the memory route: %v", memoryErr)
	}
	m.log(slog.LevelInfo, "%s is listening at %v", s.listener.Owner(), s.listener.Owner().Addresses)
	m.encryptionFixed = true
	m.server.Store(s)
	return s, nil
}

// exporter is the owner's side of a transport.
type exporter interface {
	region.Exporter
	Service() link.Service
}

// is reports whether this server is that owner. A nil server is none.
func (s *server) is(owner *wire.Owner) bool {
	return s != nil && owner.Instance == s.listener.Owner().Instance
}

func (s *server) close(ctx context.Context) error {
	s.exposing.Lock()
	s.closed = true
	s.exposing.Unlock()
	live := s.regions.Live()
	s.regions.DropAll(live)
	for _, r := range live {
		if err := s.awaitRelease(ctx, r); err != nil {
			return fault.Errorf(fault.Timeout, "a holder is still in the middle of a copy: %w", err)
		}
	}
	s.closing.Do(func() {
		s.listener.Close()
		s.free()
	})
	return nil
}

func (s *server) free() {
	for _, closer := range s.closers {
		closer()
	}
}

// await reports whether done is closed by the time that ctx ends.
func await(ctx context.Context, done <-chan struct{}) bool {
	select {
	case <-done:
	case <-ctx.Done():
	}
	return isClosed(done)
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
