package sock

import (
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/memfd"
)

// BounceSize is the most that Gather or Scatter moves at once.
const BounceSize = 128 << 10

// bounceFile is a mapped file, through which the kernel copies users' memory for
// code that has to see the bytes. So a bad address is still only an error.
type bounceFile struct {
	file   int
	mapped []byte
}

var spare struct {
	sync.Mutex
	all []bounceFile
}

const maxSpare = 16

func withBounceFile(f func(bounceFile) error) (err error) {
	var s bounceFile
	spare.Lock()
	if last := len(spare.all) - 1; last >= 0 {
		s, spare.all = spare.all[last], spare.all[:last]
	}
	spare.Unlock()
	if s.mapped == nil {
		if s.file, err = memfd.Create("bounce", BounceSize); err != nil {
			return err
		}
		if s.mapped, err = memfd.Map(s.file, 0, BounceSize, true); err != nil {
			fd.Close(s.file)
			return err
		}
	}
	err = f(s)
	spare.Lock()
	defer spare.Unlock()
	if len(spare.all) < maxSpare {
		spare.all = append(spare.all, s)
	} else {
		_ = unix.Munmap(s.mapped)
		fd.Close(s.file)
	}
	return err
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

// bounce copies between the vector and the first size bytes of a bounceFile.
func (v *Vector) bounce(s bounceFile, trap uintptr, size int) (moved int, err error) {
	err = v.move(func(parts []unix.Iovec) (uintptr, unix.Errno) {
		if moved == size {
			return 0, unix.EAGAIN
		}
		room, count := uint64(size-moved), 0
		for count < len(parts) && parts[count].Len <= room {
			room, count = room-parts[count].Len, count+1
		}
		if count == 0 {
			parts, count = []unix.Iovec{{Base: parts[0].Base, Len: room}}, 1
		}
		n, _, errno := unix.Syscall6(trap, uintptr(s.file), uintptr(unsafe.Pointer(&parts[0])), uintptr(count), uintptr(moved), 0, 0)
		if errno == 0 {
			moved += int(n)
		}
		return n, errno
	})
	if err == unix.EAGAIN {
		err = nil
	}
	return moved, err
}

// Gather passes the vector's next bytes to use, and then reports any fault
// that stopped them short.
func (v *Vector) Gather(use func([]byte) error) error {
	return withBounceFile(func(s bounceFile) error {
		n, fault := v.bounce(s, unix.SYS_PWRITEV, BounceSize)
		if err := use(s.mapped[:n]); err != nil {
			return err
		}
		return fault
	})
}

// Scatter copies p into the vector, and returns how much of it that took.
func (v *Vector) Scatter(p []byte) (n int, err error) {
	err = withBounceFile(func(s bounceFile) (err error) {
		n, err = v.bounce(s, unix.SYS_PREADV, copy(s.mapped, p))
		return err
	})
	return n, err
}
