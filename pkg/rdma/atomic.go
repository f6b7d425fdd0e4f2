package rdma

import (
	"monarch_rdma/internal/atomics"
	"monarch_rdma/internal/claim"
	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/wire"
)

// FetchAdd adds an atomic addition to the first 8 bytes of the buffer, which
// have to be aligned. The old value goes to the first 8 bytes of dst, in the
// machine's byte order. An atomic is applied at most once, and is atomic among
// all holders on all routes.
func (a *Action) FetchAdd(src Buffer, dst []byte, add int64, options ...Option) error {
	return a.addAtomic(&src.handle, dst, wire.Atomic{Operand: add}, options)
}

// CompareAndSwap is [Action.FetchAdd] for an atomic that stores swap if the old
// value equals compare.
func (a *Action) CompareAndSwap(src Buffer, dst []byte, compare, swap int64, options ...Option) error {
	return a.addAtomic(&src.handle, dst, wire.Atomic{Swaps: true, Operand: swap, Compare: compare}, options)
}

func (a *Action) addAtomic(h *wire.Handle, dst []byte, op wire.Atomic, options []Option) error {
	backing, err := backingOf(dst, options)
	switch {
	case err != nil:
		return err
	case h.Owner == nil:
		return errZeroBuffer
	case h.Access&wire.Writable == 0:
		return invalid("cannot do an atomic on a read-only buffer")
	case h.Size < counter.WordSize || len(dst) < counter.WordSize:
		return invalid("an atomic needs 8 bytes on each side, but the buffer has %d and the destination %d", h.Size, len(dst))
	case (uint64(h.Access.Skew())+h.Offset)%counter.WordSize != 0:
		return invalid("an atomic needs memory that is 8-byte aligned, and this buffer starts %d bytes past that",
			(uint64(h.Access.Skew())+h.Offset)%counter.WordSize)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	dst = dst[:counter.WordSize]
	if err := a.claims.Claim(claim.Of(dst), true); err != nil {
		return err
	}
	a.atomics.Add(a.manager.link(h.Owner).atomics, h, atomics.Op{Atomic: op, Index: a.count, Old: dst, GPU: backing.Device()})
	a.added("atomic", h.Owner)
	return nil
}
