package rdma

import (
	"monarch_rdma/internal/fault"
	"monarch_rdma/pkg/shm"
)

// Shared is memory that holders on this host map, once it is exposed. They copy
// it at the speed of memcpy, also where process_vm_readv is refused.
type Shared struct{ segment *shm.Segment }

// NewShared returns size zeroed bytes, at the cost of one descriptor. They do
// not count against /dev/shm.
func NewShared(size int) (Shared, error) {
	if size <= 0 {
		return Shared{}, invalid("cannot share %d bytes", size)
	}
	segment, err := shm.NewSegment(size)
	if err != nil {
		return Shared{}, fault.Errorf(fault.Failed, "cannot make %d bytes of shared memory: %w", size, err)
	}
	return Shared{segment}, nil
}

// Bytes returns the memory, which is outside Go's heap.
func (s Shared) Bytes() []byte { return s.segment.Bytes }

// Free gives the memory back, once the buffers in it have been dropped too.
func (s Shared) Free() { s.segment.Free() }
