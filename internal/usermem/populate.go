package usermem

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Populate gets pages for long memory that is about to be written, if it seems never
// to have been touched. One call for them all is quicker than a fault for each.
func Populate(b []byte) {
	if len(b) <= 256<<10 {
		return
	}
	page := uintptr(os.Getpagesize())
	start := uintptr(unsafe.Pointer(&b[0])) &^ (page - 1)
	size := uintptr(unsafe.Pointer(&b[len(b)-1])) + 1 - start
	var resident byte
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, (start+size/2)&^(page-1), 1, uintptr(unsafe.Pointer(&resident))); errno == 0 && resident&1 == 0 {
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, start, size, unix.MADV_POPULATE_WRITE) // the copy meets whatever is wrong
	}
}
