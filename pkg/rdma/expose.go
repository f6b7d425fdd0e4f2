package rdma

import (
	"context"
	"errors"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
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
		return Buffer{}, fault.Errorf(fault.Unavailable, "RDMA is not available: there is no ibverbs device in use, and the TCP fallback is off. "+
			"To allow it, call monarch_rdma.configure(rdma_allow_tcp_fallback=True)")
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
	return b.handle.Owner != nil && m.server.Load().owns(&b.handle)
}

// Drop revokes a buffer, from its owner or any holder. When it succeeds, no
// transfer touches that memory again. It also succeeds if the buffer was
// dropped already or its owner has exited.
func (m *Manager) Drop(ctx context.Context, b Buffer) error {
	return run(ctx, func() (*Transfer, error) { return m.StartDrop(b, NoTimeout) })
}

// StartDrop is [Manager.Drop] without the wait. If it times out, the owner goes
// on waiting for the holder that is in the way, and releases the memory then.
func (m *Manager) StartDrop(b Buffer, timeout time.Duration) (*Transfer, error) {
	return m.StartDropAll([]Buffer{b}, timeout)
}

// StartDropAll drops several buffers as one transfer.
func (m *Manager) StartDropAll(buffers []Buffer, timeout time.Duration) (*Transfer, error) {
	for _, b := range buffers {
		switch h := &b.handle; {
		case h.Owner == nil:
			return nil, errZeroBuffer
		case h.Access&wire.View != 0:
			return nil, invalid("cannot drop a slice: drop the buffer that it came from, or expose the part as a buffer of its own")
		case h.Access&wire.Droppable == 0 && !m.Owns(b):
			return nil, invalid("cannot drop a read-only buffer: only its owner %s can", h.Owner)
		}
	}
	t, err := m.newTransfer(len(buffers), timeout)
	if err != nil {
		return nil, err
	}
	for index, b := range buffers {
		if wait := m.beginDrop(&b.handle); wait != nil {
			t.spawn(func(ctx context.Context) []Failure {
				err := wait(ctx)
				if err == nil {
					return nil
				}
				failure := m.failure("drop", b.handle.Owner, err)
				failure.Index = index
				return []Failure{failure}
			})
		}
	}
	t.detach()
	return t, nil
}

// beginDrop returns the rest of a drop, or nil if it has succeeded already.
func (m *Manager) beginDrop(h *wire.Handle) func(context.Context) error {
	if s := m.server.Load(); s.owns(h) {
		released, status := s.drop(&h.Range, true)
		if status == wire.OK && (released == nil || isClosed(released)) {
			return nil
		}
		return func(ctx context.Context) error {
			if released == nil || await(ctx, released) {
				return status.Err()
			}
			return context.Cause(ctx)
		}
	}
	p, request := m.peer(h.Owner), h.Range.Append(nil)
	return func(ctx context.Context) error {
		if _, err := p.Call(ctx, wire.DropMethod, request); !errors.Is(err, link.ErrGone) {
			return err
		}
		return nil
	}
}

// drop begins to revoke a buffer. The channel is nil if there is nothing to wait for.
func (s *server) drop(want *wire.Range, byOwner bool) (<-chan struct{}, wire.Status) {
	switch r := s.regions.Find(want.ID); {
	case r == nil:
		return nil, wire.OK
	case !r.Key.Equal(&want.Key):
		return nil, wire.Unknown
	case !byOwner && r.Access&wire.Droppable == 0:
		return nil, wire.ReadOnly
	default:
		return s.regions.Drop(r), wire.OK
	}
}

func (s *server) answerDrop(ctx context.Context, body []byte) (wire.Status, []byte) {
	if len(body) != wire.RangeSize {
		return wire.BadRequest, nil
	}
	want := wire.ParseRange(body)
	released, status := s.drop(&want, false)
	if released != nil {
		await(ctx, released) // if ctx ends first, there is nobody to answer
	}
	return status, nil
}
