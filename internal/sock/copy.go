package sock

import (
	"unsafe"

	"monarch_rdma/internal/safe"
	"monarch_rdma/internal/uncached"
)

// CopyTo moves the vector's next bytes into p with the CPU, and returns how many.
func (v *Vector) CopyTo(p []byte) (int, error) { return v.copy(p, false, cached) }

// CopyFrom moves p into the vector with the CPU, and returns how much of it that took.
func (v *Vector) CopyFrom(p []byte) (int, error) { return v.copy(p, true, cached) }

// SpillFrom is CopyFrom past the cache.
func (v *Vector) SpillFrom(p []byte) (int, error) { return v.copy(p, true, uncached.Copy) }

func cached(to, from []byte) int { return copy(to, from) }

func (v *Vector) copy(p []byte, filling bool, move func(to, from []byte) int) (n int, err error) {
	for n < len(p) && !v.Done() {
		part := v.parts[v.next]
		if part.Base == nil {
			return n, ErrFault
		}
		memory := unsafe.Slice(part.Base, min(part.Len, uint64(len(p)-n)))
		to, from := p[n:], memory
		if filling {
			to, from = memory, p[n:]
		}
		if safe.Touch(memory, filling, func() { move(to, from) }) != nil {
			return n, ErrFault
		}
		n += len(memory)
		v.advance(uint64(len(memory)))
	}
	return n, nil
}
