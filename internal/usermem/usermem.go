// Package usermem lets the CPU touch users' memory, which may be a read-only
// mapping or a truncated file, without that ending the process.
package usermem

import (
	"errors"
	"runtime/debug"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrFault means that the memory is not there, or may not be written.
var ErrFault = errors.New("bad memory")

// From linux/futex.h.
const (
	futexWakeOp     = 5 | 128 // private
	futexCmpRequeue = 4 | 128
	addZero         = 1 << 28
)

const pageSize = 4096

// Usable asks the kernel about both ends of the memory, where a mapping that is
// read-only or cut short shows it. A futex is the cheapest way to ask, and what
// it writes is an atomic addition of zero.
func Usable(b []byte, write bool) bool {
	if len(b) == 0 {
		return true
	}
	first := uintptr(unsafe.Pointer(&b[0]))
	last := first + uintptr(len(b)) - 1
	return usable(last&^3, write) && (first/pageSize == last/pageSize || usable(first&^3, write))
}

var unwatched uint32

func usable(word uintptr, write bool) bool {
	var errno unix.Errno
	if write {
		_, _, errno = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&unwatched)), futexWakeOp, 0, 0, word, addZero)
	} else {
		_, _, errno = unix.Syscall6(unix.SYS_FUTEX, word, futexCmpRequeue, 0, 0, uintptr(unsafe.Pointer(&unwatched)), 0)
	}
	return errno != unix.EFAULT
}

// Touch runs f, which uses the memory, if that is [Usable]. A fault after that
// is caught too, unless the host has replaced Go's signal handlers.
func Touch(b []byte, write bool, f func()) error {
	if !Usable(b, write) {
		return ErrFault
	}
	return TouchUsable(f)
}

// TouchUsable is Touch for memory that has just been found usable.
func TouchUsable(f func()) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch value := recover(); value.(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = ErrFault
		default:
			panic(value)
		}
	}()
	f()
	return nil
}
