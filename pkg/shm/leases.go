package shm

import (
	"sync"
	"time"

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
	boards map[*board]holder
}

type holder struct {
	id  wire.HolderID
	pid int
}

func newLeases() (*leases, error) {
	file, err := memfd.Create("directory", directorySize)
	if err != nil {
		return nil, err
	}
	return &leases{directory: &directory{file: file, writable: true}, boards: map[*board]holder{}}, nil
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
	for b, h := range l.boards {
		for slot := range b.slots {
			if r := bySlot[slot]; r != nil {
				r.HeldBy(h.pid)
			}
		}
	}
}

// Visits implements [region.Witness]. Each is one lease.
func (l *leases) Visits() (all []region.Visit) {
	l.mu.RLock()
	defer l.mu.RUnlock()
	for b, h := range l.boards {
		for i, taken := 0, b.taken.Load(); taken != 0; i, taken = i+1, taken>>1 {
			if taken&1 == 0 || b.leases[i].count.Load() == 0 {
				continue
			}
			visit := region.Visit{Holder: h.id, Peer: link.ProcessName(h.pid), Operation: "copy", Route: wire.Memory}
			if began := b.notes[i].began.Load(); began != 0 {
				visit.Operation = wire.Kind(b.notes[i].kind.Load()).String()
				visit.Bytes, visit.Age = max(b.notes[i].bytes.Load(), 0), max(time.Since(time.Unix(0, began)), 0)
			}
			all = append(all, visit)
		}
	}
	return all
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
			defer l.watch(b, holder{stream.Holder, pid})()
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

func (l *leases) watch(b *board, h holder) (stop func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.boards[b] = h
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.boards, b)
		b.close()
	}
}
