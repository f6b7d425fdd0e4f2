package huge

import (
	"encoding/binary"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
)

// tries is for a page that cannot be moved just now, as while another process copies from it.
const tries = 3

// Collapse moves the private memory that is in use in b to huge pages, for as long as that is wanted.
// Its bytes stay as they are, even while they are written. This takes long, and rests half of the time.
func Collapse(b []byte, wanted func() bool) {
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
			if !isAllOurs(pagemap, page, entries) {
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

// The bits of an entry of /proc/PID/pagemap.
const (
	exclusive    = 1 << 56
	fileOrShared = 1 << 61
	present      = 1 << 63
)

// isAllOurs reports whether each small page there is this process's alone. A collapse would fill
// in those that are missing or are the kernel's page of zeros, and copy those that a fork shares.
func isAllOurs(pagemap int, page uintptr, entries []byte) bool {
	if n, _ := unix.Pread(pagemap, entries, 8*int64(page)/int64(os.Getpagesize())); n != len(entries) {
		return false
	}
	for ; len(entries) > 0; entries = entries[8:] {
		if binary.NativeEndian.Uint64(entries)&(present|exclusive|fileOrShared) != present|exclusive {
			return false
		}
	}
	return true
}
