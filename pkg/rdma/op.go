package rdma

import (
	"context"
	"time"

	"monarch_rdma/internal/plan"
	"monarch_rdma/internal/transfer"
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
func (m *Manager) TryRead(dst []byte, src Buffer) bool {
	return m.try(wire.Read, &src.handle, dst, false)
}

// TryWrite is [Manager.TryRead] for a write.
func (m *Manager) TryWrite(dst Buffer, src []byte) bool {
	return m.try(wire.Write, &dst.handle, src, false)
}

// TryOnHeap is [Manager.TryRead], or else [Manager.TryWrite], for local memory from an allocator, such
// as Go's or malloc. It saves the system call that finds a read-only mapping or a truncated file.
func (m *Manager) TryOnHeap(read bool, local []byte, remote *Buffer) bool {
	if read {
		return m.try(wire.Read, &remote.handle, local, true)
	}
	return m.try(wire.Write, &remote.handle, local, true)
}

func (m *Manager) try(kind wire.Kind, h *wire.Handle, local []byte, onHeap bool) bool {
	var bound plan.Bound
	return h.GPU == 0 && m.bind(&bound, &plan.Block{Kind: kind, Memory: local}, plan.Source{Buffer: h}) == nil &&
		m.link(h.Owner).blocks.Try(&bound, onHeap)
}

// start starts a batch of one block.
func (m *Manager) start(kind wire.Kind, h *wire.Handle, local []byte, timeout time.Duration, options []Option) (*Transfer, error) {
	backing, err := backingOf(local, options)
	if err != nil {
		return nil, err
	}
	var bound plan.Bound
	if err := m.bind(&bound, &plan.Block{Kind: kind, Memory: local, Backing: backing}, plan.Source{Buffer: h}); err != nil {
		return nil, err
	}
	t := new(blockTransfer)
	if err := m.transfers.Begin(&t.core, 1, timeout); err != nil {
		return nil, err
	}
	var batch plan.Batch
	batch.Add(m.link(h.Owner).blocks, &bound)
	t.core.Progress().Expect(batch.Size())
	t.run.Start(&t.core, &batch, m.routes())
	t.core.DetachAs(transfer.Subject{Operation: kind.String(), Owner: h.Owner})
	return &t.Transfer, nil
}

// bind is [plan.Bound.Bind], and also refuses a block that overlaps its source in this process.
func (m *Manager) bind(bound *plan.Bound, block *plan.Block, source plan.Source) error {
	if err := bound.Bind(block, source); err != nil {
		return err
	}
	if s := m.server.Load(); s.is(source.Buffer.Owner) {
		if own := s.regions.Find(source.Buffer.ID); own != nil {
			return bound.CheckOverlap(own.Data)
		}
	}
	return nil
}
