package shm

import (
	"sync"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/memfd"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/wire"
)

// leases is an owner's directory, and the boards of the holders who can see it.
type leases struct {
	directory *directory

	mu     sync.RWMutex
	boards map[*board]int // to its holder's pid
}

func newLeases() (*leases, error) {
	file, err := memfd.Create("directory", directorySize)
	if err != nil {
		return nil, err
	}
	return &leases{directory: &directory{file: file, writable: true}, boards: map[*board]int{}}, nil
}

// revoke clears the slots of the regions that offer a route, and then finds who is still
// using them. A copy cannot be interrupted, so they can only wait until it ends or its holder dies.
func (l *leases) revoke(batch []*region.Revocation, route wire.Routes) {
	bySlot := map[uint32]*region.Revocation{}
	for _, r := range batch {
		if r.Offers&route == 0 {
			continue
		}
		bySlot[r.ID.Slot()] = r
		if e, err := l.directory.entry(r.ID.Slot()); err == nil {
			e.id.Store(0)
		}
	}
	if len(bySlot) == 0 {
		return
	}
	l.mu.RLock()
	defer l.mu.RUnlock()
	for b, pid := range l.boards {
		for slot := range b.slots {
			if r := bySlot[slot]; r != nil {
				r.HeldBy(pid)
			}
		}
	}
}

// admit gives a holder a board and the directory, and then calls serve.
//
// The holder's leases count for as long as its stream lasts, and the kernel
// closes that only after its last thread has left its last system call.
func (l *leases) admit(stream *link.Stream, serve func()) {
	listing, err := memfd.ReadOnly(l.directory.file)
	if err != nil {
		return
	}
	file, err := memfd.Create("board", int64(boardSize))
	if err == nil {
		var b *board
		if b, err = mapBoard(file, false); err == nil {
			pid, _, _ := stream.Credentials() // only for messages
			defer l.watch(b, pid)()
			err = stream.SendFD(file)
		}
		fd.Close(file)
	}
	if err == nil {
		err = stream.SendFD(listing)
	}
	if fd.Close(listing); err == nil {
		serve()
	}
}

func (l *leases) watch(b *board, pid int) (stop func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.boards[b] = pid
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.boards, b)
		b.close()
	}
}
