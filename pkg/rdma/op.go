package rdma

import (
	"context"
	"time"

	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Read fills the first src.Size() bytes of dst from the buffer.
func (m *Manager) Read(ctx context.Context, dst []byte, src Buffer, options ...Option) error {
	return run(ctx, func() (*Transfer, error) { return m.StartRead(dst, src, NoTimeout, options...) })
}

// Write fills the first len(src) bytes of the buffer. When it succeeds, the
// owner can see every byte.
func (m *Manager) Write(ctx context.Context, dst Buffer, src []byte, options ...Option) error {
	return run(ctx, func() (*Transfer, error) { return m.StartWrite(dst, src, NoTimeout, options...) })
}

// StartRead is [Manager.Read] without the wait.
func (m *Manager) StartRead(dst []byte, src Buffer, timeout time.Duration, options ...Option) (*Transfer, error) {
	return m.start(wire.Read, &src.handle, dst, timeout, options)
}

// StartWrite is [Manager.Write] without the wait.
func (m *Manager) StartWrite(dst Buffer, src []byte, timeout time.Duration, options ...Option) (*Transfer, error) {
	return m.start(wire.Write, &dst.handle, src, timeout, options)
}

// TryRead does a small read from an owner on this host, if that needs no waiting,
// and reports whether it has. It saves the cost of a [Transfer]. After false, use
// [Manager.StartRead], which also says what is wrong.
func (m *Manager) TryRead(dst []byte, src Buffer) bool { return m.try(wire.Read, &src.handle, dst) }

// TryWrite is [Manager.TryRead] for a write.
func (m *Manager) TryWrite(dst Buffer, src []byte) bool { return m.try(wire.Write, &dst.handle, src) }

func (m *Manager) try(kind wire.Kind, h *wire.Handle, local []byte) bool {
	op, err := m.newOp(kind, h, local, nil)
	return err == nil && h.GPU == 0 && m.peer(h.Owner).try(kind, h.Offers, op)
}

func (p *peer) try(kind wire.Kind, offers wire.Routes, op transport.Op) bool {
	m := p.manager
	if op.Remote.Size > transport.InlineSize || m.closed.Load() {
		return false
	}
	_, conn := p.best(choice{offers: offers, allowed: m.routes()})
	if c, ok := conn.(transport.Immediate); !ok || !c.Try(kind, op) {
		return false
	}
	m.counters.add(wire.Memory, 1, op.Remote.Size)
	return true
}

func (m *Manager) start(kind wire.Kind, h *wire.Handle, local []byte, timeout time.Duration, options []Option) (*Transfer, error) {
	op, err := m.newOp(kind, h, local, options)
	if err != nil {
		return nil, err
	}
	t, err := m.newTransfer(1, timeout)
	if err != nil {
		return nil, err
	}
	t.dispatch(group{groupKey{m.peer(h.Owner).between(gpusOf(&op, h.GPU)), h.Offers, kind}, []transport.Op{op}, op.Remote.Size},
		choice{offers: h.Offers, allowed: m.routes()})
	t.detach()
	return t, nil
}

// newBareOp returns an operation on all of both memories.
func newBareOp(kind wire.Kind, h *wire.Handle, local []byte, options []Option) (op transport.Op, err error) {
	switch {
	case h.Owner == nil:
		return op, errZeroBuffer
	case kind == wire.Write && h.Access&wire.Writable == 0:
		return op, invalid("cannot write to a read-only buffer")
	}
	op.Remote, op.Local = h.Range, local
	op.Backing, err = backingOf(local, options)
	return op, err
}

// newOp checks what can be checked without the owner.
func (m *Manager) newOp(kind wire.Kind, h *wire.Handle, local []byte, options []Option) (transport.Op, error) {
	op, err := newBareOp(kind, h, local, options)
	size := uint64(len(local))
	switch {
	case err != nil:
		return op, err
	case kind == wire.Read && size < h.Size:
		return op, invalid("the destination has %d bytes, too small for the buffer's %d", size, h.Size)
	case kind == wire.Write && size > h.Size:
		return op, invalid("the source has %d bytes, too large for the buffer's %d", size, h.Size)
	}
	op.Remote.Size = min(size, h.Size)
	op.Local = local[:op.Remote.Size]
	if s := m.server.Load(); s.owns(h) {
		err = s.checkOverlap(&op)
	}
	return op, err
}

// memoryOf returns the bytes of one of this process's own ranges, or nil.
func (s *server) memoryOf(want *wire.Range) []byte {
	r := s.regions.Find(want.ID)
	if r == nil || !want.Within(uint64(len(r.Data))) {
		return nil
	}
	return r.Data[want.Offset:][:want.Size]
}

// checkOverlap refuses a copy within one process that would read bytes it had
// already written. A copy of a range onto itself is harmless.
func (s *server) checkOverlap(op *transport.Op) error {
	local, remote := spanOf(op.Local), spanOf(s.memoryOf(&op.Remote))
	if local != remote && local.overlaps(remote) {
		return invalid("data race: the local memory %v overlaps the buffer's own %v", local, remote)
	}
	return nil
}
