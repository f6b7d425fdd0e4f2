package shm

import (
	"sync"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/memfd"
)

// leases is an owner's directory, and the boards of the holders who can see it.
type leases struct {
	directory *directory

	mu     sync.RWMutex
	boards map[*board]struct{}
}

func newLeases() (*leases, error) {
	file, err := memfd.Create("directory", directorySize)
	if err != nil {
		return nil, err
	}
	return &leases{directory: &directory{file: file, writable: true}, boards: map[*board]struct{}{}}, nil
}

// revoke clears a slot, and reports whether no holder is using it. A copy cannot
// be interrupted, so there is nothing for it but to wait until each ends or dies.
func (l *leases) revoke(slot uint32) bool {
	if e, err := l.directory.entry(slot); err == nil {
		e.id.Store(0)
	}
	l.mu.RLock()
	defer l.mu.RUnlock()
	for b := range l.boards {
		if b.lists(slot) {
			return false
		}
	}
	return true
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
			defer l.watch(b)()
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

func (l *leases) watch(b *board) (stop func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.boards[b] = struct{}{}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.boards, b)
		b.close()
	}
}
