package ibv

// #include "shim.h"
import "C"

import (
	"cmp"
	"errors"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Access is what a region allows besides being read by its own device.
type Access uint

// The access bits. Relaxed gives up order between writes, which no transfer needs.
// OnDemand pins nothing: the device faults pages in as it meets them.
const (
	LocalWrite  Access = C.IBV_ACCESS_LOCAL_WRITE
	RemoteWrite Access = C.IBV_ACCESS_REMOTE_WRITE | LocalWrite
	RemoteRead  Access = C.IBV_ACCESS_REMOTE_READ
	OnDemand    Access = C.IBV_ACCESS_ON_DEMAND
	Relaxed     Access = C.IBV_ACCESS_RELAXED_ORDERING
)

// Region is registered memory.
type Region struct {
	LocalKey, RemoteKey uint32

	device *Device
	mr     *C.struct_ibv_mr
	pinned int64
}

// Registrations counts the regions that this process has registered.
var Registrations atomic.Int64

// Register pins memory, which requests then address from iova on. The two have
// to agree within a page.
func (d *Device) Register(address uintptr, size, iova uint64, access Access) (*Region, error) {
	r := new(Region)
	if access&OnDemand == 0 {
		r.pinned = int64(size)
		if err := unforked.add(r, address, size); err != nil {
			return nil, err
		}
	}
	return d.register(r, "ibv_reg_mr", access, func(access Access) (*C.struct_ibv_mr, error) {
		mr, errno := C.register_memory(d.pd, C.uintptr_t(address), C.size_t(size), C.uint64_t(iova), C.uint(access))
		return mr, errno
	})
}

// RegisterDMABuf is Register for memory at an offset in a dma-buf, which may then be closed.
func (d *Device) RegisterDMABuf(file int, offset, size, iova uint64, access Access) (*Region, error) {
	return d.register(new(Region), "ibv_reg_dmabuf_mr", access, func(access Access) (*C.struct_ibv_mr, error) {
		mr, errno := C.call_ibv_reg_dmabuf_mr(d.pd, C.uint64_t(offset), C.size_t(size), C.uint64_t(iova), C.int(file), C.int(access))
		return mr, errno
	})
}

func (d *Device) register(r *Region, call string, access Access, f func(Access) (*C.struct_ibv_mr, error)) (*Region, error) {
	if err := d.retain(); err != nil {
		unforked.remove(r)
		return nil, err
	}
	if d.ReadsOnly() {
		access &^= C.IBV_ACCESS_REMOTE_WRITE
	}
	mr, errno := f(access)
	if mr == nil {
		unforked.remove(r)
		d.Close()
		return nil, nullResult(call, errno)
	}
	Registrations.Add(1)
	d.pinned.Add(r.pinned)
	r.LocalKey, r.RemoteKey, r.device, r.mr = uint32(mr.lkey), uint32(mr.rkey), d, mr
	return r, nil
}

// Close revokes the keys. Once it succeeds the device no longer touches the memory.
func (r *Region) Close() error {
	if r.mr == nil {
		return nil
	}
	if err := failure("ibv_dereg_mr", C.call_ibv_dereg_mr(r.mr)); !gone(err) {
		return err
	}
	r.mr = nil
	unforked.remove(r)
	r.device.pinned.Add(-r.pinned)
	r.device.Close()
	return nil
}

// gone reports whether a destroying call left nothing behind. EIO comes from a
// device that has been removed, whose objects the kernel has destroyed.
func gone(err error) bool { return err == nil || errors.Is(err, unix.EIO) }

// PageSize is the size of a Page, and the largest MTU.
const PageSize = 4096

// Page is registered memory of the library's own.
type Page struct {
	*Region
	Bytes   []byte
	Address uint64 // as requests name it
}

// NewPage maps and registers size bytes.
func (d *Device) NewPage(size int, access Access) (*Page, error) { return d.NewPageAt(size, 0, access) }

// NewPageAt is NewPage at an iova, or for zero at its own address.
func (d *Device) NewPageAt(size int, iova uint64, access Access) (*Page, error) {
	bytes, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	address := uintptr(unsafe.Pointer(&bytes[0]))
	iova = cmp.Or(iova, uint64(address))
	region, err := d.Register(address, uint64(size), iova, access)
	if err != nil {
		_ = unix.Munmap(bytes)
		return nil, err
	}
	return &Page{region, bytes, iova}, nil
}

// Close frees the page.
func (p *Page) Close() {
	if p.Region.Close() == nil {
		_ = unix.Munmap(p.Bytes)
	}
}
