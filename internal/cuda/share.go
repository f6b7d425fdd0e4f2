package cuda

// #include "shim.h"
import "C"

import (
	"errors"
	"unsafe"
)

// Share is what another process maps a segment with.
type Share struct {
	Handle [64]byte
	File   int // instead of the handle, unless it is negative; to be closed with fd.Close
}

// Share opens a whole segment, for reading and writing, to whoever gets the result.
func (d *Device) Share(s Segment) (share Share, err error) {
	switch s.origin {
	case remappable:
		return share, ErrRemappable
	case pooled:
		return share, errors.New("memory from cudaMallocAsync has no CUDA IPC")
	case expandable:
		share.File, err = d.openFile("cuMemExportToShareableHandle", func(file unsafe.Pointer) C.CUresult {
			var handle C.CUmemGenericAllocationHandle
			if result := C.retain_handle(&handle, C.CUdeviceptr(s.Base)); result != 0 {
				return result
			}
			defer C.call_cuMemRelease(handle)
			return C.call_cuMemExportToShareableHandle(file, handle, C.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0)
		})
		return share, err
	}
	var handle C.struct_CUipcMemHandle_st
	err = d.do(func() error {
		return failure("cuIpcGetMemHandle", C.call_cuIpcGetMemHandle(&handle, C.CUdeviceptr(s.Base)))
	})
	return Share{*(*[64]byte)(unsafe.Pointer(&handle)), -1}, err
}

// Map lets this GPU reach another process's segment. That process may not free it
// until it has been unmapped.
func (d *Device) Map(share Share, size uint64) (memory []byte, unmap func(), err error) {
	var base C.CUdeviceptr
	var undo []func()
	unmap = func() {
		_ = d.do(func() error { // a context that cannot be entered has lost its mappings
			for i := len(undo) - 1; i >= 0; i-- {
				undo[i]()
			}
			return nil
		})
	}
	step := func(call string, result C.CUresult, back func()) bool {
		if err = failure(call, result); err == nil {
			undo = append(undo, back)
		}
		return err == nil
	}
	err = d.do(func() error {
		if share.File < 0 {
			handle := *(*C.struct_CUipcMemHandle_st)(unsafe.Pointer(&share.Handle))
			step("cuIpcOpenMemHandle", C.call_cuIpcOpenMemHandle_v2(&base, handle, C.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), func() { C.call_cuIpcCloseMemHandle(base) })
			return err
		}
		var handle C.CUmemGenericAllocationHandle
		length := C.size_t(size)
		if step("cuMemImportFromShareableHandle", C.import_handle(&handle, C.intptr_t(share.File)), func() { C.call_cuMemRelease(handle) }) &&
			step("cuMemAddressReserve", C.call_cuMemAddressReserve(&base, length, 0, 0, 0), func() { C.call_cuMemAddressFree(base, length) }) &&
			step("cuMemMap", C.call_cuMemMap(base, length, 0, handle, 0), func() { C.call_cuMemUnmap(base, length) }) {
			access := C.struct_CUmemAccessDesc_st{kind: C.CU_MEM_LOCATION_TYPE_DEVICE, id: C.int(d.number - 1), flags: C.CU_MEM_ACCESS_FLAGS_PROT_READWRITE}
			return failure("cuMemSetAccess", C.call_cuMemSetAccess(base, length, &access, 1))
		}
		return err
	})
	if err != nil {
		unmap()
		return nil, nil, err
	}
	return Memory(uint64(base), size), unmap, nil
}
