package shm

import (
	"hash/maphash"
	"strconv"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/wire"
)

// maxFileCopy is the largest copy for which /proc/PID/mem, which copies twice and a page at a
// time, is quicker than process_vm_readv.
const maxFileCopy = 8 << 10

// A memFile is an owner's /proc/PID/mem. The descriptor is tied to the address space
// that it was opened on, and reads as empty after an exit or an exec. So a copy
// through it needs no canary, and a small one is half a microsecond quicker.
type memFile struct {
	fd int
	// The file ignores a private mapping's protection, as a debugger has to. So it
	// writes only where process_vm_writev lately has: these are hashes of such places.
	writable [1024]atomic.Uint64
}

// openMemFile returns nil unless the file can be had, and has the owner's secret.
func openMemFile(pid int, canaryAt uintptr, secret [len(canary{}.secret)]byte) *memFile {
	file, err := fd.Open(func() (int, error) {
		return unix.Open("/proc/"+strconv.Itoa(pid)+"/mem", unix.O_RDWR|unix.O_CLOEXEC, 0)
	})
	if err != nil {
		return nil
	}
	var found [len(secret)]byte
	if n, _ := unix.Pread(file, found[:], int64(canaryAt)); n != len(found) || found != secret {
		fd.Close(file)
		return nil
	}
	return &memFile{fd: file}
}

var placeSeed = maphash.MakeSeed()

// place hashes a buffer and the pages of some of its bytes.
func place(id wire.BufferID, address uintptr, size int) uint64 {
	start := uint64(address)
	return maphash.Comparable(placeSeed, [3]uint64{uint64(id), start >> 12, (start + uint64(size) - 1) >> 12})
}

// move reports whether it has moved all of local, from or to an address in that buffer. If not,
// the usual call finds out why.
func (f *memFile) move(kind wire.Kind, local []byte, id wire.BufferID, address uintptr) bool {
	trap := uintptr(unix.SYS_PREAD64)
	if kind == wire.Write {
		trap = unix.SYS_PWRITE64
		if hash := place(id, address, len(local)); f.writable[hash%uint64(len(f.writable))].Load() != hash {
			return false
		}
	}
	// Raw, since it is over sooner than Go's scheduler could use the time.
	n, _, errno := syscall.RawSyscall6(trap, uintptr(f.fd), uintptr(unsafe.Pointer(unsafe.SliceData(local))), uintptr(len(local)), address, 0, 0)
	return errno == 0 && n > 0 && int(n) == len(local)
}

// wrote notes that process_vm_writev has written there.
func (f *memFile) wrote(id wire.BufferID, address uintptr, size int) {
	hash := place(id, address, size)
	f.writable[hash%uint64(len(f.writable))].Store(hash)
}
