// Package ceiling times the bare system calls that the transports are built
// on, so that the benchmark can compare the two in one run. It shares no code
// with them.
package ceiling

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// inLanes times f on each lane's share of size, all at once.
func inLanes(lanes, size int, f func(lane, from, to int) error) (time.Duration, error) {
	errs := make([]error, lanes)
	var running sync.WaitGroup
	start := time.Now()
	for lane := range lanes {
		running.Go(func() { errs[lane] = f(lane, size*lane/lanes, size*(lane+1)/lanes) })
	}
	running.Wait()
	return time.Since(start), errors.Join(errs...)
}

// median times f count times.
func median(count int, f func() error) (time.Duration, error) {
	took := make([]time.Duration, count)
	epoch := time.Now()
	for i := range took {
		start := time.Since(epoch)
		if err := f(); err != nil {
			return 0, err
		}
		took[i] = time.Since(epoch) - start
	}
	slices.Sort(took)
	return took[count/2], nil
}

func whole(n, want int, err error) error {
	if err == nil && n != want {
		return fmt.Errorf("moved %d bytes of %d", n, want)
	}
	return err
}

// Copy times one process_vm_readv or process_vm_writev a lane.
func Copy(pid int, write bool, local []byte, remote uintptr, lanes int) (time.Duration, error) {
	move := unix.ProcessVMReadv
	if write {
		move = unix.ProcessVMWritev
	}
	return inLanes(lanes, len(local), func(_, from, to int) error {
		n, err := move(pid, []unix.Iovec{{Base: &local[from], Len: uint64(to - from)}},
			[]unix.RemoteIovec{{Base: remote + uintptr(from), Len: to - from}}, 0)
		return whole(n, to-from, err)
	})
}

// SmallCopy returns the median time of a process_vm_readv of a few bytes. The
// call is raw, so that none of the time is Go's.
func SmallCopy(pid int, local []byte, remote uintptr, count int) (time.Duration, error) {
	to, from := unix.Iovec{Base: &local[0], Len: uint64(len(local))}, unix.RemoteIovec{Base: remote, Len: len(local)}
	return median(count, func() error {
		n, _, errno := unix.RawSyscall6(unix.SYS_PROCESS_VM_READV, uintptr(pid), uintptr(unsafe.Pointer(&to)), 1, uintptr(unsafe.Pointer(&from)), 1, 0)
		if errno != 0 {
			return errno
		}
		return whole(int(n), len(local), nil)
	})
}

// Gather times reading pieces of one size, 1,024 to a call, on one thread.
func Gather(pid int, local, remote []uintptr, size int) (time.Duration, error) {
	to, from := make([]unix.Iovec, len(local)), make([]unix.RemoteIovec, len(local))
	for i := range local {
		to[i] = unix.Iovec{Base: (*byte)(unsafe.Add(nil, local[i])), Len: uint64(size)}
		from[i] = unix.RemoteIovec{Base: remote[i], Len: size}
	}
	start := time.Now()
	for first := 0; first < len(to); first += 1024 {
		last := min(first+1024, len(to))
		n, err := unix.ProcessVMReadv(pid, to[first:last], from[first:last], 0)
		if err := whole(n, (last-first)*size, err); err != nil {
			return 0, err
		}
	}
	return time.Since(start), nil
}
