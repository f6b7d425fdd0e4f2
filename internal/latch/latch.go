// Package latch is a flag that is set once, and that a thread can sleep on.
//
// A thread that has called in from C is woken from a channel by way of a second
// thread, which doubles the delay. A futex wakes it directly.
package latch

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/spin"
)

const (
	unset = iota
	watched
	set
)

const futexWait, futexWake = 0 | 128, 1 | 128 // private

// Latch is unset at first.
type Latch struct{ state atomic.Uint32 }

// IsSet reports whether Set has been called.
func (l *Latch) IsSet() bool { return l.state.Load() == set }

// Set wakes every thread in Wait.
func (l *Latch) Set() {
	if l.state.Swap(set) == watched {
		_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&l.state)), futexWake, 1<<31-1)
	}
}

// spinTime is how long Wait stays awake.
const spinTime = 50 * time.Microsecond

// Wait blocks this thread until Set, for limit at most.
func (l *Latch) Wait(limit time.Duration) {
	start := time.Now()
	for spin.Until(min(limit, spinTime), l.IsSet); !l.IsSet(); {
		waited := time.Since(start)
		if waited >= limit {
			return
		}
		l.state.CompareAndSwap(unset, watched)
		left := unix.NsecToTimespec(int64(limit - waited))
		_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&l.state)), futexWait, watched, uintptr(unsafe.Pointer(&left)), 0, 0)
	}
}
