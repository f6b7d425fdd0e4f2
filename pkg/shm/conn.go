package shm

import (
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/usermem"
	"monarch_rdma/internal/wire"
)

// conn is a holder's access to all of one owner's memory.
type conn struct {
	session
	pid    int
	canary uintptr
	secret [len(canary{}.secret)]byte
	uses   uses
}

func (c *conn) Start(job *transport.Job) { c.start(job, c) }

func (c *conn) Try(kind wire.Kind, op transport.Op, _ bool) bool {
	if op.Remote.Size <= maxFileCopy && c.tryFile(kind, &op) {
		return true
	}
	call := calls.Get().(*call)
	defer call.recycle()
	call.lone = op
	call.pieces = append(call.pieces[:0], transport.Piece{Op: &call.lone, Size: op.Remote.Size})
	return c.copy(kind, call) == nil && call.pieces[0].Err == nil
}

// tryFile is the shortest way for a small copy.
func (c *conn) tryFile(kind wire.Kind, op *transport.Op) bool {
	c.inUse.RLock()
	defer c.inUse.RUnlock()
	if c.Broken() || c.file == nil {
		return false
	}
	e, err := c.check(&op.Remote, kind)
	if err != nil {
		return false
	}
	address := uintptr(e.address + op.Remote.Offset)
	return c.underLeaseOf(op.Remote.ID, e, func() bool { return c.file.move(kind, op.Local, op.Remote.ID, address) })
}

func (c *conn) Help(job *transport.Job, limit time.Duration) { c.copiers.help(job, limit) }

// Cancel has nothing to do: the copies under way end within milliseconds.
func (c *conn) Cancel(*transport.Job) {}

func (c *conn) watch() {
	c.stream.AwaitHangup()
	c.fail(c.gone())
}

func (c *conn) copy(kind wire.Kind, call *call) error {
	return c.underLease(kind, call, func(want *wire.Range) (*entry, []byte, uintptr, error) {
		e, err := c.check(want, kind)
		if err != nil {
			return nil, nil, 0, err
		}
		return e, nil, uintptr(e.address + want.Offset), nil
	}, func(todo []leased) error { return c.move(kind, call, todo) })
}

func (c *conn) move(kind wire.Kind, call *call, todo []leased) error {
	if c.file == nil || len(todo) != 1 || todo[0].Size > maxFileCopy {
		return c.moveByPid(kind, call, todo)
	}
	if c.file.move(kind, todo[0].Local(), todo[0].Op.Remote.ID, todo[0].address) {
		return nil
	}
	err := c.moveByPid(kind, call, todo)
	if kind == wire.Write && err == nil && todo[0].Err == nil && todo[0].Size > 0 {
		c.file.wrote(todo[0].Op.Remote.ID, todo[0].address, len(todo[0].Local()))
	}
	return err
}

func (c *conn) moveByPid(kind wire.Kind, call *call, todo []leased) error {
	for i := range todo {
		if kind == wire.Read {
			usermem.Populate(todo[i].Local())
		}
		if todo[i].entry.wantsHint.Load() != 0 {
			c.uses.note(&todo[i], c.stream)
		}
	}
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

// check does for the owner what it would do for a request over a socket.
func (c *conn) check(want *wire.Range, kind wire.Kind) (*entry, error) {
	e, err := c.entry(want.ID)
	if err != nil {
		return nil, err
	}
	status := wire.OK
	switch {
	case e.key != want.Key:
		status = wire.Unknown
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
