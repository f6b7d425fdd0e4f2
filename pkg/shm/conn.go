package shm

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// conn is a holder's access to one owner's memory.
type conn struct {
	owner   *wire.Owner
	stream  *link.Stream
	copiers *pool
	pid     int
	canary  uintptr
	secret  [len(canary{}.secret)]byte

	broken atomic.Pointer[error]

	inUse     sync.RWMutex // shared by each copy, exclusive for freeing
	directory *directory
	board     *board
}

// inlineSize is the most that is copied at the call, which takes about as long
// as waking a thread would.
const inlineSize = 128 << 10

func (c *conn) Start(job *transport.Job) {
	job.Carrier = c
	if job.Size > inlineSize || len(job.Ops) > 32 {
		c.copiers.add(job)
		return
	}
	call := calls.Get().(*call)
	call.pieces, _ = job.Cut(call.pieces[:0], inlineSize+1, maxPieces)
	c.finish(job, call)
}

func (c *conn) Help(job *transport.Job, limit time.Duration) { c.copiers.help(job, limit) }

// Cancel has nothing to do: the copies under way end within milliseconds.
func (c *conn) Cancel(*transport.Job) {}

func (c *conn) Broken() bool { return c.broken.Load() != nil }

func (c *conn) Close() { c.fail(fault.ErrClosed) }

// fail breaks the connection for good. The stream outlasts every copy, since
// the owner takes its end as the end of our leases.
func (c *conn) fail(cause error) {
	c.broken.CompareAndSwap(nil, &cause)
	c.inUse.Lock()
	defer c.inUse.Unlock()
	if c.directory != nil {
		c.directory.close()
	}
	if c.board != nil {
		c.board.close()
	}
	c.directory, c.board = nil, nil
	c.stream.Close()
}

func (c *conn) gone() error {
	return fault.Errorf(fault.Unreachable, "cannot reach %s: %w", c.owner, link.ErrGone)
}

// finish copies the pieces in call, settles them, and recycles it.
func (c *conn) finish(job *transport.Job, call *call) {
	defer call.recycle()
	if len(call.pieces) == 0 {
		return
	}
	if err := c.copy(job.Kind, call); err != nil {
		c.fail(err)
		transport.FailAll(call.pieces, err)
		job.Abort(err)
	}
	job.Settle(call.pieces)
}

// copy moves the pieces under a lease. It returns only errors that break the
// connection; the rest belong to their pieces.
func (c *conn) copy(kind wire.Kind, call *call) error {
	c.inUse.RLock()
	defer c.inUse.RUnlock()
	if broken := c.broken.Load(); broken != nil {
		return *broken
	}
	index := c.board.take()
	defer c.board.give(index)
	todo := c.lease(&c.board.leases[index], kind, call)

	for len(todo) > 0 {
		call.begin(kind, c.canary)
		for _, piece := range todo {
			call.add(piece.Local(), piece.address)
		}
		moved, errno := call.run(c.pid)
		switch {
		case errno == unix.ESRCH, errno == unix.EFAULT, errno == 0 && kind == wire.Read && call.token != c.secret:
			return c.gone()
		case errno != 0:
			return refusal(kind, errno)
		}
		for len(todo) > 0 && moved >= todo[0].Size {
			moved, todo = moved-todo[0].Size, todo[1:]
		}
		if len(todo) > 0 { // the call stopped at a bad page
			todo[0].Err = c.blame(call, todo[0].address+uintptr(moved))
			todo = todo[1:]
		}
	}
	return nil
}

// lease checks each piece, and returns those that may be copied until l ends.
func (c *conn) lease(l *lease, kind wire.Kind, call *call) []leased {
	call.leased = call.leased[:0]
	for i := range call.pieces {
		piece := &call.pieces[i]
		want := &piece.Op.Remote
		e, err := c.check(want, kind)
		if piece.Err = err; err == nil {
			l.slots[len(call.leased)] = want.ID.Slot()
			call.leased = append(call.leased, leased{piece, e, uintptr(e.address + want.Offset + piece.Skip)})
		}
	}
	l.count.Store(uint32(len(call.leased)))

	// An id never returns, so one that still stands has stood since its check.
	todo := call.leased[:0]
	for _, piece := range call.leased {
		if piece.entry.id.Load() == uint64(piece.Op.Remote.ID) {
			todo = append(todo, piece)
		} else {
			piece.Err = wire.Unknown.Err()
		}
	}
	return todo
}

// check does for the owner what it would do for a request over a socket.
func (c *conn) check(want *wire.Range, kind wire.Kind) (*entry, error) {
	if want.ID == 0 || want.ID.Slot() >= region.MaxRegions {
		return nil, wire.Unknown.Err()
	}
	e, err := c.directory.entry(want.ID.Slot())
	if err != nil {
		return nil, unavailable("cannot map the owner's table of buffers: %w", err)
	}
	status := wire.OK
	switch {
	case e.id.Load() != uint64(want.ID) || e.key != want.Key:
		return nil, wire.Unknown.Err()
	case !want.Within(e.size):
		status = wire.OutOfBounds
	case kind == wire.Write && wire.Access(e.access)&wire.Writable == 0:
		status = wire.ReadOnly
	}
	if status != wire.OK && e.id.Load() != uint64(want.ID) { // what was read was the slot's next buffer
		status = wire.Unknown
	}
	return e, status.Err()
}

// blame finds out whose memory stopped a copy at the given remote address.
func (c *conn) blame(call *call, remote uintptr) error {
	kind := call.kind
	call.begin(wire.Read, c.canary)
	call.add(make([]byte, 1), remote)
	moved, errno := call.run(c.pid)
	switch {
	case errno != 0:
		return c.gone()
	case moved == 0:
		return wire.BadMemory.Err()
	case kind == wire.Write:
		return fault.Errorf(fault.Failed, "either the owner's memory is not writable, or %w", transport.ErrLocalMemory)
	}
	return transport.ErrLocalMemory
}
