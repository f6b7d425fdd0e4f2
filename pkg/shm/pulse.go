package shm

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/guard"
)

// A pulse is a word in the directory that the kernel marks before the owner's pid
// or addresses can mean anything else: it is a robust futex, held by a thread that
// only an exit or an exec ends. A read after which it still beats came from the
// owner, and so can do without the canary, which costs half a system call.
type pulse struct{ word atomic.Uint32 }

const ownerDied = 1 << 30 // FUTEX_OWNER_DIED

func (p *pulse) beats() bool {
	word := p.word.Load()
	return word != 0 && word&ownerDied == 0
}

// robustList is the kernel's struct robust_list_head, with its one entry.
type robustList struct {
	first   *uintptr
	offset  uintptr // from the entry to its futex
	pending uintptr
	entry   uintptr // the next, which is the head again
}

// start makes the pulse beat until stop, if this kernel has robust futexes.
func (p *pulse) start() (stop func()) {
	stopping, stopped := make(chan struct{}), make(chan struct{})
	guard.Go(func() {
		defer close(stopped)
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		var libc, size uintptr
		if _, _, errno := unix.Syscall(unix.SYS_GET_ROBUST_LIST, 0, uintptr(unsafe.Pointer(&libc)), uintptr(unsafe.Pointer(&size))); errno != 0 {
			return
		}
		var pinner runtime.Pinner
		defer pinner.Unpin()
		list := new(robustList)
		pinner.Pin(list)
		list.first, list.entry = &list.entry, uintptr(unsafe.Pointer(list))
		list.offset = uintptr(unsafe.Pointer(p)) - uintptr(unsafe.Pointer(&list.entry))
		if _, _, errno := unix.Syscall(unix.SYS_SET_ROBUST_LIST, list.entry, size, 0); errno != 0 {
			return
		}
		p.word.Store(uint32(unix.Gettid()))
		<-stopping
		p.word.Store(0)
		_, _, _ = unix.Syscall(unix.SYS_SET_ROBUST_LIST, libc, size, 0)
	})
	return func() {
		close(stopping)
		<-stopped
	}
}
