package shm

import (
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// call is the arguments of one system call, and room to prepare them.
type call struct {
	kind   wire.Kind
	token  [len(canary{}.secret)]byte // the local end of the canary's iovec
	local  []unix.Iovec
	remote []unix.RemoteIovec

	long   bool         // its job is too long to stay in the cache
	lone   transport.Op // an operation that has no job
	pieces []transport.Piece
	leased []leased
}

// leased is a piece that passed its checks.
type leased struct {
	*transport.Piece
	entry   *entry
	mapped  []byte // all of its operation's remote range, if that is mapped here
	address uintptr
}

var calls = sync.Pool{New: func() any { return new(call) }}

func (c *call) recycle() {
	clear(c.local)
	clear(c.pieces)
	c.long, c.lone = false, transport.Op{}
	clear(c.leased[:min(len(c.pieces), cap(c.leased))])
	calls.Put(c)
}

// begin starts the lists afresh, with the canary.
func (c *call) begin(kind wire.Kind, canaryAt uintptr) {
	if kind == wire.Write {
		canaryAt += unsafe.Offsetof(canary{}.scratch)
	}
	clear(c.local)
	c.kind, c.local, c.remote = kind, c.local[:0], c.remote[:0]
	c.add(c.token[:], canaryAt)
}

// add appends a range, joining it to the one before where they touch: the
// kernel looks up pages once for each remote iovec.
func (c *call) add(local []byte, remote uintptr) {
	c.local = append(c.local, unix.Iovec{Base: unsafe.SliceData(local), Len: uint64(len(local))})
	if last := len(c.remote) - 1; last > 0 && c.remote[last].Base+uintptr(c.remote[last].Len) == remote {
		c.remote[last].Len += len(local)
	} else {
		c.remote = append(c.remote, unix.RemoteIovec{Base: remote, Len: len(local)})
	}
}

// run returns how many bytes moved after the canary's.
func (c *call) run(pid int) (moved uint64, errno unix.Errno) {
	trap := uintptr(unix.SYS_PROCESS_VM_READV)
	if c.kind == wire.Write {
		trap = unix.SYS_PROCESS_VM_WRITEV
	}
	n, _, errno := unix.Syscall6(trap, uintptr(pid),
		uintptr(unsafe.Pointer(&c.local[0])), uintptr(len(c.local)),
		uintptr(unsafe.Pointer(&c.remote[0])), uintptr(len(c.remote)), 0)
	if errno != 0 {
		return 0, errno
	}
	if int(n) < len(c.token) {
		return 0, unix.EFAULT
	}
	return uint64(int(n) - len(c.token)), 0
}
