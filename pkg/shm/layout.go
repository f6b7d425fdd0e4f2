// Package shm is the same-host route: the holder copies straight between the
// two processes' memory with process_vm_readv and process_vm_writev.
//
// Memory that the owner took from a Segment, the holder maps and copies itself.
//
// The owner takes no part in a transfer, so the two agree through shared
// memory. The owner lists its buffers in a directory. A holder writes the slots
// that it is about to touch on its board, and then checks the directory again;
// an owner that drops a buffer clears its entry, and then checks every board.
// One of them always sees the other.
//
// Programs use this package through package rdma.
package shm

import (
	"math/bits"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/memfd"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// entry describes one buffer. The other fields hold while id does.
type entry struct {
	id      atomic.Uint64 // a wire.BufferID, or zero
	address uint64
	size    uint64
	key     wire.Key
	access  uint64
	// wantsHint is 1 while the owner would like to hear that the buffer is used again and again.
	wantsHint atomic.Uint64
	_         [8]byte
}

const (
	pageEntries   = 1 << 14
	directorySize = region.MaxRegions * int64(unsafe.Sizeof(entry{}))
)

// directory is a sparse file of entries indexed by slot, mapped a page of
// entries at a time as it is needed.
type directory struct {
	file     int
	writable bool
	pages    [region.MaxRegions / pageEntries]atomic.Pointer[[pageEntries]entry]

	mu     sync.Mutex
	mapped [][]byte
}

// entry returns the entry of a slot below region.MaxRegions.
func (d *directory) entry(slot uint32) (*entry, error) {
	page := d.pages[slot/pageEntries].Load()
	if page == nil {
		var err error
		if page, err = d.mapPage(slot / pageEntries); err != nil {
			return nil, err
		}
	}
	return &page[slot%pageEntries], nil
}

func (d *directory) mapPage(index uint32) (*[pageEntries]entry, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.pages[index].Load() == nil {
		const size = int(unsafe.Sizeof([pageEntries]entry{}))
		mapped, err := memfd.Map(d.file, int64(index)*int64(size), size, d.writable)
		if err != nil {
			return nil, err
		}
		d.mapped = append(d.mapped, mapped)
		d.pages[index].Store((*[pageEntries]entry)(unsafe.Pointer(&mapped[0])))
	}
	return d.pages[index].Load(), nil
}

func (d *directory) close() {
	for _, mapped := range d.mapped {
		_ = unix.Munmap(mapped)
	}
	fd.Close(d.file)
}

// maxPieces fills one system call, whose first iovec is the canary's.
const maxPieces = 1023

// lease lists the slots that one system call touches.
type lease struct {
	count atomic.Uint32
	slots [maxPieces]uint32
}

// note describes a lease to whoever asks the owner who is inside. A small copy has no time to
// spare for one, and a holder of the first release writes none.
type note struct {
	began atomic.Int64 // in Unix nanoseconds, or zero if there is no note
	bytes atomic.Int64
	kind  atomic.Uint64 // a wire.Kind
	_     [8]byte
}

const maxUnnoted = transport.InlineSize

func (n *note) set(kind wire.Kind, bytes uint64) {
	n.kind.Store(uint64(kind))
	n.bytes.Store(int64(bytes))
	n.began.Store(time.Now().UnixNano())
}

// board is one holder's leases. The holder writes it and the owner reads it.
type board struct {
	taken  atomic.Uint64 // a bit for each lease
	_      [2040]byte
	notes  [64]note // for each lease
	leases [64]lease
}

const boardSize = int(unsafe.Sizeof(board{}))

func mapBoard(file int, writable bool) (*board, error) {
	mapped, err := memfd.Map(file, 0, boardSize, writable)
	if err != nil {
		return nil, err
	}
	return (*board)(unsafe.Pointer(&mapped[0])), nil
}

func (b *board) close() { _ = unix.Munmap(unsafe.Slice((*byte)(unsafe.Pointer(b)), boardSize)) }

// take returns the index of an empty lease, to be passed to give.
func (b *board) take() int {
	for {
		taken := b.taken.Load()
		if index := bits.TrailingZeros64(^taken); index == len(b.leases) {
			runtime.Gosched()
		} else if b.taken.CompareAndSwap(taken, taken|1<<index) {
			return index
		}
	}
}

func (b *board) give(index int) {
	b.leases[index].count.Store(0)
	b.taken.And(^(1 << index))
}

// slots yields the slots that the leases name. A lease that is rewritten
// meanwhile has ended, and its successor has yet to check the directory.
func (b *board) slots(yield func(uint32) bool) {
	for taken := b.taken.Load(); taken != 0; taken &= taken - 1 {
		l := &b.leases[bits.TrailingZeros64(taken)]
		for i := range min(l.count.Load(), maxPieces) {
			if !yield(atomic.LoadUint32(&l.slots[i])) {
				return
			}
		}
	}
}
