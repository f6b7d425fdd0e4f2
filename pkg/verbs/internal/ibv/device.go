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
	"net/netip"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/wire"
)

var load = sync.OnceValue(func() error {
	if problem := C.load_library(); problem != nil {
		return errors.New(C.GoString(problem))
	}
	// Before Linux 5.12, a fork would leave the device with the child's copy of a
	// page. The only cure keeps registered pages from children altogether.
	if C.call_ibv_is_fork_initialized() == C.IBV_FORK_DISABLED {
		return failure("ibv_fork_init", C.call_ibv_fork_init())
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
	return fmt.Sprintf("firmware %s, vendor %#x, part %d, max_qp %d, max_qp_wr %d, max_cqe %d, max_mr %d, read depth %d",
		C.GoString(&a.fw_ver[0]), a.vendor_id, a.vendor_part_id, a.max_qp, a.max_qp_wr, a.max_cqe, a.max_mr, d.readDepth())
}

func (d *Device) readDepth() uint8 {
	return uint8(max(min(d.attr.max_qp_rd_atom, d.attr.max_qp_init_rd_atom, 16), 1))
}

// Port is the state of one of a device's ports.
type Port struct {
	Number     uint8
	Link       wire.Link
	MTU        uint8 // as the verbs count it: 1 is 256 bytes, and 5 is 4096
	MaxMessage uint32
	LID        uint16
	GID        netip.Addr
	GIDIndex   uint8
}

// Port returns a port that is active, with the given GID or, for a negative
// index, the best.
func (d *Device) Port(number, gidIndex int) (Port, error) {
	if err := d.retain(); err != nil {
		return Port{}, err
	}
	defer d.Close()
	var attr C.struct_ibv_port_attr
	result := C.call_ibv_query_port(d.context, C.uint8_t(number), (*C.struct__compat_ibv_port_attr)(unsafe.Pointer(&attr)))
	if err := failure("ibv_query_port", result); err != nil {
		return Port{}, err
	}
	if attr.state != C.IBV_PORT_ACTIVE {
		return Port{}, errors.New("its port is down")
	}
	p := Port{Number: uint8(number), MTU: uint8(attr.active_mtu), MaxMessage: uint32(attr.max_msg_sz), LID: uint16(attr.lid)}
	if d.efa != nil {
		p.Link, p.MaxMessage = wire.EFA, uint32(d.efa.max_rdma_size)
	} else if attr.link_layer == C.IBV_LINK_LAYER_ETHERNET {
		p.Link = wire.RoCE
	}
	best := 0
	for index := 0; index < min(int(attr.gid_tbl_len), 256) && best < bestGID; index++ {
		var entry C.struct_ibv_gid_entry
		if gidIndex >= 0 && index != gidIndex ||
			C.call__ibv_query_gid_ex(d.context, C.uint32_t(number), C.uint32_t(index), &entry, 0, C.sizeof_struct_ibv_gid_entry) != 0 {
			continue
		}
		gid := netip.AddrFrom16(*(*[16]byte)(unsafe.Pointer(&entry.gid)))
		if merit := gidMerit(gid, p.Link == wire.RoCE, entry.gid_type == C.IBV_GID_TYPE_ROCE_V2); merit > best {
			best, p.GID, p.GIDIndex = merit, gid, uint8(index)
		}
	}
	switch {
	case best > 0:
		return p, nil
	case gidIndex >= 0:
		return p, fmt.Errorf("it has no GID at index %d (rdma_gid_index)", gidIndex)
	}
	return p, errors.New("it has no GID")
}

const bestGID = 4

// gidMerit prefers what routers carry: RoCE v2 over IPv4, then over IPv6.
func gidMerit(gid netip.Addr, ethernet, v2 bool) int {
	switch {
	case gid.IsUnspecified():
		return 0
	case !ethernet, v2 && gid.Is4In6() && !gid.IsLinkLocalUnicast():
		return bestGID
	case v2 && !gid.IsLinkLocalUnicast():
		return 3
	case v2:
		return 2
	}
	return 1
}
