package sock

import (
	"unsafe"

	"monarch_rdma/internal/uncached"
	"monarch_rdma/internal/usermem"
)

// CopyTo moves the vector's next bytes into p with the CPU, and returns how many.
func (v *Vector) CopyTo(p []byte) (int, error) { return v.copy(p, false, false) }

// CopyFrom moves p into the vector with the CPU, and returns how much of it that took.
// For long, see [uncached.Copy].
func (v *Vector) CopyFrom(p []byte, long bool) (int, error) { return v.copy(p, true, long) }

func (v *Vector) copy(p []byte, filling, long bool) (n int, err error) {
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
		if usermem.Touch(memory, filling, func() { uncached.Copy(to, from, long) }) != nil {
			return n, ErrFault
		}
		n += len(memory)
		v.advance(uint64(len(memory)))
	}
	return n, nil
}

// Pass has f read, or else fill, up to limit of the vector's next bytes with the CPU. f returns how
// many it has used of those given, and may be interrupted by a fault in them.
func (v *Vector) Pass(limit int, filling bool, f func([]byte) (int, error)) (err error) {
	for limit > 0 && err == nil && !v.Done() {
		part := v.parts[v.next]
		if part.Base == nil {
			return ErrFault
		}
		memory := unsafe.Slice(part.Base, min(part.Len, uint64(limit)))
		limit -= len(memory)
		fault := usermem.Touch(memory, filling, func() {
			for n := 0; len(memory) > 0 && err == nil; memory = memory[n:] {
				n, err = f(memory)
				v.advance(uint64(n))
			}
		})
		if fault != nil {
			return ErrFault
		}
	}
	return err
}
