package sock

import (
	"errors"
	"io"
	"unsafe"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/racehint"
)

const maxIovecs = 1024 // UIO_MAXIOV

// ErrFault means that the kernel could not use the memory of one part of a
// Vector. The stream is intact, and stands within that part.
var ErrFault = errors.New("bad memory")

// Vector is a list of parts to send or fill, and how far that has got.
// The zero value is empty.
type Vector struct {
	parts []unix.Iovec
	next  int
	// singly is set by a fault. The kernel does not say where one was, so the
	// rest goes a part at a time.
	singly bool
}

// Reset empties the vector and lets go of its parts.
func (v *Vector) Reset() {
	clear(v.parts)
	*v = Vector{parts: v.parts[:0]}
}

// Add appends a part.
func (v *Vector) Add(p []byte) {
	v.parts = append(v.parts, unix.Iovec{Base: unsafe.SliceData(p), Len: uint64(len(p))})
}

// AddHole appends a part that has no memory, and so faults.
func (v *Vector) AddHole(size uint64) { v.parts = append(v.parts, unix.Iovec{Len: size}) }

// Done reports whether every part has been moved.
func (v *Vector) Done() bool {
	v.advance(0)
	return v.next == len(v.parts)
}

// Left returns how many bytes have yet to move, or limit if that is less.
func (v *Vector) Left(limit int) int {
	left := uint64(0)
	for _, part := range v.parts[v.next:] {
		if left += part.Len; left >= uint64(limit) {
			return limit
		}
	}
	return int(left)
}

// Skip passes over the part that faulted. It returns the part's index, and how
// many of its bytes the stream still expects.
func (v *Vector) Skip() (index, left int) {
	v.next++
	return v.next - 1, int(v.parts[v.next-1].Len)
}

func (v *Vector) advance(n uint64) {
	for ; v.next < len(v.parts); v.next++ {
		part := &v.parts[v.next]
		if n < part.Len {
			part.Base, part.Len = (*byte)(unsafe.Add(unsafe.Pointer(part.Base), n)), part.Len-n
			return
		}
		n -= part.Len
	}
}

// move hands what is left to call, a system call, until it fails.
func (v *Vector) move(call func(parts []unix.Iovec) (uintptr, unix.Errno)) error {
	for !v.Done() {
		count := min(len(v.parts)-v.next, maxIovecs)
		if v.singly {
			count = 1
		}
		n, errno := call(v.parts[v.next:][:count])
		switch {
		case errno == unix.EFAULT && count == 1:
			return ErrFault
		case errno == unix.EFAULT:
			v.singly = true
		case errno != 0:
			return errno
		case n == 0:
			return io.ErrUnexpectedEOF
		default:
			v.advance(uint64(n))
		}
	}
	return nil
}

func (v *Vector) moveOver(fd int, trap, flags uintptr) error {
	if trap == unix.SYS_SENDMSG {
		racehint.Sending()
	} else {
		defer racehint.Received()
	}
	return v.move(func(parts []unix.Iovec) (uintptr, unix.Errno) {
		msg := unix.Msghdr{Iov: &parts[0], Iovlen: uint64(len(parts))}
		n, _, errno := unix.Syscall(trap, uintptr(fd), uintptr(unsafe.Pointer(&msg)), flags)
		return n, errno
	})
}

// Send writes the rest of v.
func (s *Socket) Send(v *Vector) error {
	return s.retry(unix.EPOLLOUT, func(fd int) error { return v.moveOver(fd, unix.SYS_SENDMSG, unix.MSG_NOSIGNAL) })
}

// TrySend writes as much of v as it can without waiting. Whatever stopped it
// short is for Send to meet.
func (s *Socket) TrySend(v *Vector) {
	_ = s.use(func(fd int) error { return v.moveOver(fd, unix.SYS_SENDMSG, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT) })
}

// Receive fills the rest of v.
func (s *Socket) Receive(v *Vector) error {
	return s.retry(unix.EPOLLIN, func(fd int) error { return v.moveOver(fd, unix.SYS_RECVMSG, unix.MSG_WAITALL) })
}

// TryReceive fills as much of v as it can without waiting.
func (s *Socket) TryReceive(v *Vector) {
	_ = s.use(func(fd int) error { return v.moveOver(fd, unix.SYS_RECVMSG, unix.MSG_DONTWAIT) })
}
