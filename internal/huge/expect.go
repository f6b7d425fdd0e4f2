package huge

import (
	"strconv"
	"strings"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Expect comes before all of b is written. If that seems never to have been touched, its faults then bring huge pages.
func Expect(b []byte) {
	start, end := pagesIn(b)
	if start >= end {
		return
	}
	var resident byte
	middle := start + ((end-start)/2)&^(pageSize()-1)
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, middle, 1, uintptr(unsafe.Pointer(&resident))); errno == 0 && resident&1 == 0 && mayAdvise() {
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, start, end-start, unix.MADV_HUGEPAGE)
	}
}

// countEvery is how often the process's mappings are counted.
const countEvery = 1024

var (
	advised atomic.Uint64
	crowded atomic.Bool
)

// mayAdvise keeps half of the kernel's limit on mappings free, since advice may cut one into three.
func mayAdvise() bool {
	if advised.Add(1)%countEvery == 0 {
		limit, _ := strconv.Atoi(readText("/proc/sys/vm/max_map_count"))
		crowded.Store(strings.Count(readText("/proc/self/maps"), "\n") >= limit/2)
	}
	return !crowded.Load()
}
