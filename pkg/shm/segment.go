package shm

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/tidwall/btree"
	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/huge"
	"monarch_rdma/internal/memfd"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
)

// Segment is memory that holders on this host can map. Forked children share it.
type Segment struct {
	Bytes []byte

	id   uint64
	file int

	// Guarded by segments.mu.
	users   int // its maker, and the regions in it
	freed   bool
	moving  bool // to huge pages, or has been
	holders map[*mappedSession]struct{}
}

// segments is this process's, by address.
var segments struct {
	any atomic.Bool

	mu     sync.Mutex
	byBase btree.Map[uintptr, *Segment]
	lastID uint64
}

// NewSegment returns zeroed memory, outside Go's heap and /dev/shm.
func NewSegment(size int) (*Segment, error) {
	file, err := memfd.Create("shared", int64(size))
	if err != nil {
		return nil, err
	}
	bytes, err := unix.Mmap(file, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		fd.Close(file)
		return nil, fmt.Errorf("mmap: %w", err)
	}
	segments.mu.Lock()
	defer segments.mu.Unlock()
	segments.lastID++
	s := &Segment{Bytes: bytes, id: segments.lastID, file: file, users: 1, holders: map[*mappedSession]struct{}{}}
	segments.byBase.Set(transport.AddressOf(bytes), s)
	segments.any.Store(true)
	return s, nil
}

// Free gives the memory back, once the buffers in it have been dropped too.
func (s *Segment) Free() {
	segments.mu.Lock()
	defer segments.mu.Unlock()
	if !s.freed {
		s.freed = true
		s.release()
	}
}

// release ends one use. The caller holds segments.mu.
func (s *Segment) release() {
	if s.users--; s.users > 0 {
		return
	}
	segments.byBase.Delete(transport.AddressOf(s.Bytes))
	_ = unix.Munmap(s.Bytes)
	fd.Close(s.file)
	for holder := range s.holders {
		holder.tellFreed(s)
	}
}

// collapse moves the segment to huge pages in the background, once. The caller holds segments.mu.
func (s *Segment) collapse(allowed func() bool) {
	if s.moving || !huge.Fits(s.Bytes) || !allowed() {
		return
	}
	s.moving = true
	panics.Go(func() {
		huge.Collapse(s.Bytes, huge.Shared, func() bool {
			segments.mu.Lock()
			defer segments.mu.Unlock()
			return !s.freed && allowed()
		})
	})
}

// segmentOf returns the segment that data lies in, or nil. The caller holds segments.mu.
func segmentOf(data []byte) (found *Segment) {
	segments.byBase.Descend(transport.AddressOf(data), func(base uintptr, s *Segment) bool {
		if transport.AddressOf(data)-base+uintptr(len(data)) <= uintptr(len(s.Bytes)) {
			found = s
		}
		return false
	})
	return found
}

// InSegment reports whether holders could map data.
func InSegment(data []byte) bool {
	if !segments.any.Load() {
		return false
	}
	segments.mu.Lock()
	defer segments.mu.Unlock()
	return segmentOf(data) != nil
}
