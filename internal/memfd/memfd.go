// Package memfd makes and maps anonymous shared files.
package memfd

import (
	"fmt"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
)

// Create returns a sparse file whose size is sealed, so that no process can
// make another fault by shrinking it. Close it with [fd.Close].
func Create(name string, size int64) (int, error) {
	file, err := fd.Open(func() (int, error) {
		return unix.MemfdCreate("monarch_rdma "+name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	})
	if err != nil {
		return -1, fmt.Errorf("memfd_create: %w", err)
	}
	_ = unix.Fchmod(file, 0o600) // or another user could reopen a read-only descriptor for writing
	if err = unix.Ftruncate(file, size); err == nil {
		_, err = unix.FcntlInt(uintptr(file), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		fd.Close(file)
		return -1, fmt.Errorf("sizing a memfd: %w", err)
	}
	return file, nil
}

// Map maps part of a file from Create, possibly another process's, after
// checking that the part is there to stay. Forked children do not inherit the
// mapping. Free it with [unix.Munmap].
func Map(file int, offset int64, size int, writable bool) ([]byte, error) {
	seals, err := unix.FcntlInt(uintptr(file), unix.F_GET_SEALS, 0)
	var stat unix.Stat_t
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 || unix.Fstat(file, &stat) != nil || stat.Size-offset < int64(size) {
		return nil, fmt.Errorf("not a sealed file of %d bytes", offset+int64(size))
	}
	protection := unix.PROT_READ
	if writable {
		protection |= unix.PROT_WRITE
	}
	mapped, err := unix.Mmap(file, offset, size, protection, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("mmap: %w", err)
	}
	_ = unix.Madvise(mapped, unix.MADV_DONTFORK)
	return mapped, nil
}

// ReadOnly opens a file from Create again, for a process that must not write it.
func ReadOnly(file int) (int, error) {
	return fd.Open(func() (int, error) {
		return unix.Open(fmt.Sprintf("/proc/self/fd/%d", file), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	})
}
