package rdma

import (
	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/shm"
)

// An ExposeOption adjusts one call of [Manager.Expose].
type ExposeOption func(*exposure)

type exposure struct {
	access    wire.Access
	gpu       *cuda.Device
	onRelease func(wire.BufferID)
}

// ReadOnly lets holders neither write nor drop. The owner can still drop.
func ReadOnly() ExposeOption {
	return func(e *exposure) { e.access &^= wire.Writable | wire.Droppable }
}

// Immutable refuses writes, but lets any holder drop.
func Immutable() ExposeOption {
	return func(e *exposure) { e.access &^= wire.Writable }
}

// OnRelease has f called with the buffer's [Buffer.ID] once nothing can touch
// its memory again, whoever dropped it. f must not block.
func OnRelease(f func(id uint64)) ExposeOption {
	release := func(id wire.BufferID) { f(uint64(id)) }
	return func(e *exposure) { e.onRelease = release }
}

// Expose opens data, in place, to whoever gets the handle. The manager keeps
// data alive until the buffer is dropped. Memory from outside Go's heap has to
// stay mapped until then: see [OnRelease].
func (m *Manager) Expose(data []byte, options ...ExposeOption) (Buffer, error) {
	if len(data) == 0 {
		return Buffer{}, invalid("cannot expose memory of size 0")
	}
	if m.Backend() == "none" {
		return Buffer{}, fault.ErrNoBackend
	}
	e := exposure{access: wire.Writable | wire.Droppable}
	for _, option := range options {
		option(&e)
	}
	s, err := m.serve()
	if err != nil {
		return Buffer{}, err
	}
	s.exposing.RLock()
	defer s.exposing.RUnlock()
	if s.closed {
		return Buffer{}, fault.ErrClosed
	}
	offers := s.routes & m.routes()
	if !shm.InSegment(data) {
		offers &^= wire.Mapped
	}
	direct := offers &^ wire.IPC
	if e.gpu == nil {
		offers = direct
	} else {
		direct = offers & (wire.IPC | wire.Verbs)
	}
	r, err := s.regions.Expose(data, e.gpu, e.access.WithSkew(transport.AddressOf(data)), direct, e.onRelease)
	if err != nil {
		return Buffer{}, err
	}
	return Buffer{wire.Handle{
		Range: wire.Range{ID: r.ID, Key: r.Key, Size: uint64(len(data))},
		Owner: s.listener.Owner(), Access: r.Access, Offers: offers, GPU: e.gpu.Number(),
	}}, nil
}

// Owns reports whether this manager exposed the buffer.
func (m *Manager) Owns(b Buffer) bool {
	return b.handle.Owner != nil && m.server.Load().is(b.handle.Owner)
}
