// Package ibv is libibverbs, loaded at run time.
//
// Each object has one owner, which closes it. A Device outlives its queue pairs
// and regions: closing it takes effect when the last of them has gone.
package ibv

/*
#cgo LDFLAGS: -ldl
#include "shim.h"
*/
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
)

var load = sync.OnceValue(func() error {
	if problem := C.load_library(); problem != nil {
		return errors.New(C.GoString(problem))
	}
	// Before Linux 5.13, a fork may leave the device with the child's copy of a page. The only
	// cure keeps registered pages from children. The library refuses once anything has registered.
	if C.call_ibv_is_fork_initialized() == C.IBV_FORK_DISABLED && C.call_ibv_fork_init() != 0 {
		unforked = &unforkedPages{ranges: map[*Region]pageRange{}}
	}
	return nil
})

// failure describes a call that returns an errno.
func failure(call string, result C.int) error {
	if result == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", call, unix.Errno(max(result, -result)))
}

// nullResult describes a call that returned NULL.
func nullResult(call string, errno error) error {
	errno = cmp.Or(errno, error(unix.EIO))
	var limit unix.Rlimit
	if errors.Is(errno, unix.ENOMEM) || errors.Is(errno, unix.EPERM) {
		if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur != unix.RLIM_INFINITY {
			return fmt.Errorf("%s: %w (locked memory is limited to %d KiB: raise it with ulimit -l)", call, errno, limit.Cur>>10)
		}
	}
	return fmt.Errorf("%s: %w", call, errno)
}

// Device is an open device and its protection domain.
type Device struct {
	Name  string
	Ports int

	context *C.struct_ibv_context
	pd      *C.struct_ibv_pd
	attr    C.struct_ibv_device_attr
	efa     *C.struct_efadv_device_attr // nil for any other device
	users   atomic.Int64
	pinned  atomic.Int64
}

// OpenAll opens every InfiniBand, RoCE and EFA device. The error describes those
// that would not open, or why there are none.
func OpenAll() (devices []*Device, err error) {
	var list **C.struct_ibv_device
	var count C.int
	fd.WithoutFork(func() { // a child would inherit the library's lock
		if err = load(); err == nil {
			list = C.call_ibv_get_device_list(&count)
		}
	})
	if list == nil || count == 0 {
		err = cmp.Or(err, errors.New("the kernel lists no RDMA device"))
	}
	if list == nil {
		return nil, err
	}
	defer C.call_ibv_free_device_list(list)
	for _, listed := range unsafe.Slice(list, count) {
		d := &Device{Name: C.GoString(&listed.name[0])}
		if problem := d.open(listed); problem != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", d.Name, problem))
		} else {
			devices = append(devices, d)
		}
	}
	return devices, err
}

func (d *Device) open(listed *C.struct_ibv_device) (err error) {
	if listed.transport_type != C.IBV_TRANSPORT_IB && listed.transport_type != C.IBV_TRANSPORT_UNSPECIFIED {
		return errOtherKind
	}
	fd.OpenAll(func() []int {
		context, errno := C.call_ibv_open_device(listed)
		if d.context = context; context == nil {
			err = nullResult("ibv_open_device", errno)
			return nil
		}
		return d.descriptors()
	})
	if err != nil {
		return err
	}
	d.users.Store(1)
	pd, errno := C.call_ibv_alloc_pd(d.context)
	var attr C.struct_ibv_device_attr
	if d.pd = pd; pd == nil {
		err = nullResult("ibv_alloc_pd", errno)
	} else {
		err = failure("ibv_query_device", C.call_ibv_query_device(d.context, &attr))
	}
	if err == nil && listed.transport_type != C.IBV_TRANSPORT_IB {
		err = d.openEFA()
	}
	if err != nil {
		d.Close()
	}
	d.attr, d.Ports = attr, int(attr.phys_port_cnt)
	return err
}

func (d *Device) descriptors() []int { return []int{int(d.context.cmd_fd), int(d.context.async_fd)} }

var (
	errOtherKind = errors.New("it is not InfiniBand, RoCE or EFA")
	errClosed    = errors.New("the device is closed")
)

// retain keeps the device open until a matching Close.
func (d *Device) retain() error {
	for {
		users := d.users.Load()
		if users == 0 {
			return errClosed
		}
		if d.users.CompareAndSwap(users, users+1) {
			return nil
		}
	}
}

// Close gives up one use of the device.
func (d *Device) Close() {
	if d.users.Add(-1) != 0 {
		return
	}
	if d.pd != nil {
		C.call_ibv_dealloc_pd(d.pd)
	}
	fd.CloseWith(func() { C.call_ibv_close_device(d.context) }, d.descriptors()...)
}

func (d *Device) String() string {
	a := &d.attr
	return fmt.Sprintf("firmware %s, vendor %#x, part %d, max_qp %d, max_qp_wr %d, max_cqe %d, max_mr %d, max_mr_size %#x, read depth %d",
		C.GoString(&a.fw_ver[0]), a.vendor_id, a.vendor_part_id, a.max_qp, a.max_qp_wr, a.max_cqe, a.max_mr, a.max_mr_size, d.readDepth())
}

// IsEFA reports whether the device is an EFA.
func (d *Device) IsEFA() bool { return d.efa != nil }

// MaxQueuePairs returns how many queue pairs the device has for the whole host.
func (d *Device) MaxQueuePairs() int { return int(d.attr.max_qp) }

// MaxRegion returns the most bytes that one registration can have.
func (d *Device) MaxRegion() uint64 { return cmp.Or(uint64(d.attr.max_mr_size), math.MaxUint64) }

// Capacity returns about how many bytes of ordinary pages the device can have registered at
// once, or zero if it has no such limit. An EFA maps some 23 million pages.
func (d *Device) Capacity() uint64 {
	if d.efa == nil {
		return 0
	}
	return min(d.MaxRegion(), 88<<30)
}

// Pinned returns how many bytes this process has registered with the device, dma-bufs aside.
func (d *Device) Pinned() uint64 { return uint64(d.pinned.Load()) }

func (d *Device) readDepth() uint8 {
	return uint8(max(min(d.attr.max_qp_rd_atom, d.attr.max_qp_init_rd_atom, 16), 1))
}
