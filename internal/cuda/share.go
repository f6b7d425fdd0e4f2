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
	Fabric bool // the handle is a fabric's, and not one of CUDA IPC
	File   int  // instead of the handle, unless it is negative; to be closed with fd.Close
}

// KeepsPages reports whether a mapping keeps the segment's pages alive. If not, its owner may
// not free it until it has been unmapped.
func (s Share) KeepsPages() bool { return s.Fabric || s.File >= 0 }

// Share opens a whole segment, for reading and writing, to whoever gets the result.
func (d *Device) Share(s Segment) (Share, error) {
	switch s.origin {
	case remappable:
		return Share{}, ErrRemappable
	case pooled:
		return Share{}, errors.New("memory from cudaMallocAsync has no CUDA IPC")
	case expandable:
		return d.export(s)
	}
	var handle C.struct_CUipcMemHandle_st
	err := d.do(func() error {
		return failure("cuIpcGetMemHandle", C.call_cuIpcGetMemHandle(&handle, C.CUdeviceptr(s.Base)))
	})
	return Share{Handle: *(*[64]byte)(unsafe.Pointer(&handle)), File: -1}, err
}

// export shares a piece of an expandable segment. torch makes it for a fabric handle where it can,
// and otherwise for a descriptor.
func (d *Device) export(s Segment) (Share, error) {
	as := func(kind C.CUmemAllocationHandleType, result unsafe.Pointer) C.CUresult {
		var handle C.CUmemGenericAllocationHandle
		if failed := C.retain_handle(&handle, C.CUdeviceptr(s.Base)); failed != 0 {
			return failed
		}
		defer C.call_cuMemRelease(handle)
		return C.call_cuMemExportToShareableHandle(result, handle, kind, 0)
	}
	const call = "cuMemExportToShareableHandle"
	file, err := d.openFile(call, func(file unsafe.Pointer) C.CUresult { return as(C.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, file) })
	var handle [64]byte
	if err != nil && d.do(func() error { return failure(call, as(C.CU_MEM_HANDLE_TYPE_FABRIC, unsafe.Pointer(&handle))) }) == nil {
		return Share{Handle: handle, Fabric: true, File: -1}, nil
	}
	return Share{File: file}, err
}

func (s Share) importTo(handle *C.CUmemGenericAllocationHandle) C.CUresult {
	if s.Fabric {
		fabric := s.Handle
		return C.call_cuMemImportFromShareableHandle(handle, unsafe.Pointer(&fabric), C.CU_MEM_HANDLE_TYPE_FABRIC)
	}
	return C.import_handle(handle, C.intptr_t(s.File))
}

// Map lets this GPU reach another process's segment. Both it and unmap may wait for
// this process's kernels.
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
		if !share.KeepsPages() {
			handle := *(*C.struct_CUipcMemHandle_st)(unsafe.Pointer(&share.Handle))
			step("cuIpcOpenMemHandle", C.call_cuIpcOpenMemHandle_v2(&base, handle, C.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), func() { C.call_cuIpcCloseMemHandle(base) })
			return err
		}
		var handle C.CUmemGenericAllocationHandle
		length := C.size_t(size)
		if step("cuMemImportFromShareableHandle", share.importTo(&handle), func() { C.call_cuMemRelease(handle) }) &&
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
