package shm

import (
	"sync"
	"sync/atomic"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// session is a holder's view of an owner's directory, and its board there.
type session struct {
	owner   *wire.Owner
	stream  *link.Stream
	copiers *pool
	broken  atomic.Pointer[error]

	inUse     sync.RWMutex // shared by each copy, exclusive for freeing
	directory *directory
	board     *board
	file      *memFile // nil for mapped memory, or if /proc refuses
}

// A copier moves the pieces of a call. It returns only errors that break the
// session; the rest belong to their pieces.
type copier interface {
	copy(kind wire.Kind, call *call) error
	fail(cause error)
}

func (s *session) receiveLeases() error {
	file, err := s.stream.ReceiveFD()
	if err != nil {
		return err
	}
	defer fd.Close(file)
	if s.board, err = mapBoard(file, true); err != nil {
		return err
	}
	listing, err := s.stream.ReceiveFD()
	if err == nil {
		s.directory = &directory{file: listing}
	}
	return err
}

func (s *session) start(job *transport.Job, by copier) {
	job.Carrier = by
	if job.Size > transport.InlineSize || len(job.Ops) > 32 {
		s.copiers.add(job)
		return
	}
	call := calls.Get().(*call)
	call.pieces, _ = job.Cut(call.pieces[:0], transport.InlineSize+1, maxPieces)
	finish(job, call)
}

// finish copies the pieces in call, settles them, and recycles it.
func finish(job *transport.Job, call *call) {
	defer call.recycle()
	if len(call.pieces) == 0 {
		return
	}
	by := job.Carrier.(copier)
	if err := by.copy(job.Kind, call); err != nil {
		by.fail(err)
		transport.FailAll(call.pieces, err)
		job.Abort(err)
	}
	job.Settle(call.pieces)
}

// Broken implements [transport.Conn].
func (s *session) Broken() bool { return s.broken.Load() != nil }

// Close implements [transport.Conn].
func (s *session) Close() { s.fail(fault.ErrClosed) }

// fail breaks the session for good. The stream outlasts every copy, since the
// owner takes its end as the end of our leases.
func (s *session) fail(cause error) {
	s.broken.CompareAndSwap(nil, &cause)
	s.inUse.Lock()
	defer s.inUse.Unlock()
	if s.directory != nil {
		s.directory.close()
	}
	if s.board != nil {
		s.board.close()
	}
	if s.file != nil {
		fd.Close(s.file.fd)
	}
	s.directory, s.board, s.file = nil, nil, nil
	s.stream.Close()
}

func (s *session) gone() error {
	return fault.Errorf(fault.Unreachable, "cannot reach %s: %w", s.owner, link.ErrGone)
}

// entry returns the entry of a buffer that is live now.
func (s *session) entry(id wire.BufferID) (*entry, error) {
	if id == 0 || id.Slot() >= region.MaxRegions {
		return nil, wire.Unknown.Err()
	}
	e, err := s.directory.entry(id.Slot())
	switch {
	case err != nil:
		return nil, unavailable("cannot map the owner's table of buffers: %w", err)
	case e.id.Load() != uint64(id):
		return nil, wire.Unknown.Err()
	}
	return e, nil
}

// underLease checks each piece of a call, and passes move those that the owner
// cannot release until it returns. check gives a range's entry, and either its
// bytes as mapped here or its address in the owner.
func (s *session) underLease(kind wire.Kind, call *call, check func(*wire.Range) (*entry, []byte, uintptr, error), move func([]leased) error) error {
	s.inUse.RLock()
	defer s.inUse.RUnlock()
	if broken := s.broken.Load(); broken != nil {
		return *broken
	}
	index := s.board.take()
	defer s.board.give(index)
	l := &s.board.leases[index]

	var bytes uint64
	call.leased = call.leased[:0]
	for i := range call.pieces {
		piece := &call.pieces[i]
		e, mapped, address, err := check(&piece.Op.Remote)
		if piece.Err = err; err == nil {
			bytes += piece.Size
			l.slots[len(call.leased)] = piece.Op.Remote.ID.Slot()
			call.leased = append(call.leased, leased{piece, e, mapped, address + uintptr(piece.Skip)})
		}
	}
	if bytes > maxUnnoted {
		n := &s.board.notes[index]
		n.set(kind, bytes)
		defer n.began.Store(0)
	}
	l.count.Store(uint32(len(call.leased)))

	// Ids are never reused, so an entry that still has its id has not changed since the check.
	todo := call.leased[:0]
	for _, piece := range call.leased {
		if piece.entry.id.Load() == uint64(piece.Op.Remote.ID) {
			todo = append(todo, piece)
		} else {
			piece.Err = wire.Unknown.Err()
		}
	}
	return move(todo)
}

// underLeaseOf is underLease for one buffer, whose entry has been checked. It returns the result
// of move, or false if the buffer has been dropped since. The caller holds inUse.
func (s *session) underLeaseOf(id wire.BufferID, e *entry, move func() bool) bool {
	index := s.board.take()
	defer s.board.give(index)
	l := &s.board.leases[index]
	l.slots[0] = id.Slot()
	l.count.Store(1)
	return e.id.Load() == uint64(id) && move()
}
