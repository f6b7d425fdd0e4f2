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
