package huge

import (
	"encoding/binary"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
)

// tries is for a page that cannot be moved just now, as while another process copies from it.
const tries = 3

// Kind says which pages may be moved: the bits of their entries in /proc/PID/pagemap. A collapse would
// fill in those that are missing or are the kernel's page of zeros, and copy those that a fork shares.
type Kind struct{ mask, bits uint64 }

const (
	exclusive    = 1 << 56
	fileOrShared = 1 << 61
	present      = 1 << 63
)

var (
	// Private is ordinary memory that this process alone has.
	Private = Kind{present | exclusive | fileOrShared, present | exclusive}
	// Shared is a memfd's.
	Shared = Kind{present | fileOrShared, present | fileOrShared}
)

var oneAtATime sync.Mutex

// Collapse moves the memory that is in use in b to huge pages, for as long as that is wanted. Its bytes
// stay as they are, even while they are written. This takes long, and rests half of the time.
func Collapse(b []byte, kind Kind, wanted func() bool) {
	oneAtATime.Lock()
	defer oneAtATime.Unlock()
	pagemap, err := fd.Open(func() (int, error) { return unix.Open("/proc/self/pagemap", unix.O_RDONLY|unix.O_CLOEXEC, 0) })
	if err != nil {
		return
	}
	defer fd.Close(pagemap)
	entries := make([]byte, 8*int(pageSize())/os.Getpagesize())
	for page, end := pagesIn(b); page < end; page += pageSize() {
		for range tries {
			if !wanted() {
				return
			}
			if !kind.covers(pagemap, page, entries) {
				break
			}
			began := time.Now()
			_, _, errno := unix.Syscall(unix.SYS_MADVISE, page, pageSize(), unix.MADV_COLLAPSE)
			if errno == unix.ENOMEM { // no huge page is free, and each search for one is slow
				return
			}
			if time.Sleep(time.Since(began)); errno != unix.EAGAIN {
				break
			}
		}
	}
}

// covers reports whether each small page within a huge one is of this kind.
func (k Kind) covers(pagemap int, page uintptr, entries []byte) bool {
	if n, _ := unix.Pread(pagemap, entries, 8*int64(page)/int64(os.Getpagesize())); n != len(entries) {
		return false
	}
	for ; len(entries) > 0; entries = entries[8:] {
		if binary.NativeEndian.Uint64(entries)&k.mask != k.bits {
			return false
		}
	}
	return true
}
