package cuda

// #include "shim.h"
import "C"

import (
	"errors"
	"os"
	"unsafe"

	"monarch_rdma/internal/fd"
)

func addressOf(b []byte) C.CUdeviceptr {
	return C.CUdeviceptr(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}

// Memory returns the bytes at an address on a GPU.
func Memory(address, size uint64) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, address)), size)
}

// Allocate returns memory on the GPU.
func (d *Device) Allocate(size int) ([]byte, error) {
	var address C.CUdeviceptr
	if err := d.do(func() error { return failure("cuMemAlloc", C.call_cuMemAlloc_v2(&address, C.size_t(size))) }); err != nil {
		return nil, err
	}
	return Memory(uint64(address), uint64(size)), nil
}

// Free undoes Allocate.
func (d *Device) Free(memory []byte) error {
	return d.do(func() error { return failure("cuMemFree", C.call_cuMemFree_v2(addressOf(memory))) })
}

// Pin lets every GPU copy to and from host memory at full speed. The caller keeps
// that alive until it has unpinned it.
func (d *Device) Pin(host []byte) (unpin func(), err error) {
	start := unsafe.Pointer(&host[0])
	err = d.do(func() error {
		return failure("cuMemHostRegister", C.call_cuMemHostRegister_v2(start, C.size_t(len(host)), C.CU_MEMHOSTREGISTER_PORTABLE))
	})
	if err != nil {
		return nil, err
	}
	return func() {
		_ = d.do(func() error { return failure("cuMemHostUnregister", C.call_cuMemHostUnregister(start)) })
	}, nil
}

// openFile runs a call that makes a descriptor, which is to be closed with [fd.Close].
func (d *Device) openFile(call string, f func(file unsafe.Pointer) C.CUresult) (int, error) {
	var file C.int
	// The driver may block, and may have handlers of its own for a fork; so not within fd.Open.
	if err := d.do(func() error { return failure(call, f(unsafe.Pointer(&file))) }); err != nil {
		return -1, err
	}
	return fd.Open(func() (int, error) { return int(file), nil })
}

// HasDMABuf reports whether the driver offers [Device.DMABuf].
func (d *Device) HasDMABuf() bool {
	return attribute(d.device, C.CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0
}

// Coherent reports whether the GPU has a link of its own to the CPU, as on Grace. A dma-buf goes by that.
func (d *Device) Coherent() bool {
	return attribute(d.device, C.CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES) != 0
}

// DMABuf returns a descriptor by which a NIC can reach some memory, and where in it that starts.
func (d *Device) DMABuf(address uintptr, size uint64) (file int, offset uint64, err error) {
	return d.dmaBuf(address, size, 0)
}

// DMABufOverPCIe is DMABuf by the PCIe port of a GPU that is coherent.
func (d *Device) DMABufOverPCIe(address uintptr, size uint64) (file int, offset uint64, err error) {
	return d.dmaBuf(address, size, C.CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE)
}

func (d *Device) dmaBuf(address uintptr, size uint64, flags C.ulonglong) (file int, offset uint64, err error) {
	if !d.HasDMABuf() {
		return -1, 0, errors.New("the GPU's driver does not offer it")
	}
	page := uint64(os.Getpagesize())
	offset = uint64(address) % page
	file, err = d.openFile("cuMemGetHandleForAddressRange", func(file unsafe.Pointer) C.CUresult {
		return C.call_cuMemGetHandleForAddressRange(file, C.CUdeviceptr(uint64(address)-offset), C.size_t((offset+size+page-1)/page*page),
			C.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, flags)
	})
	return file, offset, err
}
