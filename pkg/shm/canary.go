package shm

import (
	crand "crypto/rand"
	"fmt"
	"math/rand/v2"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A canary is a page that the owner maps at a random address, and that its
// forks do not inherit. A copy touches it first, so one that reaches another
// process, after a pid is reused or an exec, faults before it moves a byte.
//
// The page starts with a secret. A holder shows that it may read the owner's
// memory, and so learns nothing new from the directory, by repeating it.
type canary struct {
	secret  [16]byte
	scratch [16]byte // where a write touches the page
}

func mapCanary() (*canary, error) {
	var err error
	// The range narrows until it fits this kernel's address space.
	for top := uint64(1) << 46; top >= 1<<34; top >>= 1 {
		for range 4 {
			at := uintptr(1<<32+rand.Uint64N(top-1<<32)) &^ (1<<16 - 1)
			var page unsafe.Pointer
			page, err = unix.MmapPtr(-1, 0, unsafe.Add(nil, at), unsafe.Sizeof(canary{}), unix.PROT_READ|unix.PROT_WRITE,
				unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED_NOREPLACE)
			if err == nil {
				c := (*canary)(page)
				_ = unix.Madvise(c.secret[:], unix.MADV_DONTFORK)
				_, _ = crand.Read(c.secret[:]) // never fails
				return c, nil
			}
		}
	}
	return nil, fmt.Errorf("mmap: %w", err)
}

func (c *canary) close() { _ = unix.MunmapPtr(unsafe.Pointer(c), unsafe.Sizeof(*c)) }
