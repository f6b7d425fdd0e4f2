package fd

import (
	"sync"

	"golang.org/x/sys/unix"
)

// Limit returns how many descriptors this process may have open, as of now.
func Limit() int {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // fails only on bad arguments
	return int(min(limit.Cur, 1<<30))
}

// spare is a descriptor that is held only so that it can be given up.
var spare struct {
	sync.Mutex
	fd   int
	held bool
}

// Reserve sets one descriptor aside for [FreeReserve], if it can and has not already.
func Reserve() {
	spare.Lock()
	defer spare.Unlock()
	if !spare.held {
		fd, err := Open(func() (int, error) { return unix.Eventfd(0, unix.EFD_CLOEXEC) })
		spare.fd, spare.held = fd, err == nil
	}
}

// FreeReserve makes room for one descriptor, in a process that has run out.
func FreeReserve() {
	spare.Lock()
	defer spare.Unlock()
	if spare.held {
		Close(spare.fd)
		spare.held = false
	}
}
