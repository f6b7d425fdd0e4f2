package transport

import (
	"context"
	"sync/atomic"
	"unsafe"

	"monarch_rdma/internal/wire"
)

// Mapper is a Conn that maps the owner's memory, so that this process's CPU can do atomics there.
type Mapper interface {
	// Fetch maps the buffers of the operations, and gives the errors of those that it cannot.
	Fetch(ctx context.Context, ops []Op) map[wire.Range]error
	// Atomic applies an atomic to a word that is mapped already. If it cannot, for whatever
	// reason, it has changed nothing.
	Atomic(op wire.Atomic) (old int64, applied bool)
}

// ApplyAtomic does an atomic on an aligned word that is known to be there, and
// returns the old value.
func ApplyAtomic(word []byte, op *wire.Atomic) int64 {
	at := (*atomic.Int64)(unsafe.Pointer(&word[:8][0]))
	if !op.Swaps {
		return at.Add(op.Operand) - op.Operand
	}
	for {
		if old := at.Load(); old != op.Compare || at.CompareAndSwap(old, op.Operand) {
			return old
		}
	}
}
