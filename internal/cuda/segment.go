package cuda

// #include "shim.h"
import "C"

import (
	"cmp"
	"errors"
	"unsafe"
)

// Segment is memory as the driver has handed it out: one of torch's segments, or
// one of the pieces that an expandable segment is mapped in. New memory at an old
// address is never an equal Segment.
type Segment struct {
	Base, Size uint64

	buffer, block uint64 // ids that the driver does not use twice
	origin        origin
}

// origin is the kind of allocator that a segment has come from.
type origin uint8

const (
	allocated  origin = iota // cuMemAlloc
	pooled                   // cudaMallocAsync
	expandable               // cuMemMap, by torch, which unmaps only what no tensor uses
	remappable               // cuMemMap, by anyone else
)

// Contains reports whether an address lies within the segment.
func (s Segment) Contains(address uint64) bool { return address-s.Base < s.Size }

// Remappable reports whether its allocator may take its pages from under a live tensor, and later
// map others there. Nothing tells when it does, and a mapping or a registration keeps the old pages.
func (s Segment) Remappable() bool { return s.origin == remappable }

// ErrRemappable is why another process gets no direct access to such memory.
var ErrRemappable = errors.New("its allocator can map new pages under it, as vLLM's sleep mode and torch_memory_saver do")

// SegmentAt returns the segment that an address lies in now.
func (d *Device) SegmentAt(address uint64) (s Segment, err error) {
	err = d.do(func() (err error) {
		ask := func(which C.CUpointer_attribute) (value uint64) { // narrower answers fill its low bytes
			result := C.call_cuPointerGetAttribute(unsafe.Pointer(&value), which, C.CUdeviceptr(address))
			err = cmp.Or(err, failure("cuPointerGetAttribute", result))
			return value
		}
		s.buffer = ask(C.CU_POINTER_ATTRIBUTE_BUFFER_ID)
		switch {
		case ask(C.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE) != 0:
		case inPool(address):
			s.origin = pooled
		default:
			s.Base, s.Size = ask(C.CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR), ask(C.CU_POINTER_ATTRIBUTE_MAPPING_SIZE)
			s.block, s.origin = ask(C.CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID), remappable
			// torch reserves addresses for an eighth more than the GPU has, rounded up to a piece.
			if ask(C.CU_POINTER_ATTRIBUTE_RANGE_SIZE)-(d.size+d.size/8) < s.Size {
				s.origin = expandable
			}
			return err
		}
		var base C.CUdeviceptr
		var size C.size_t
		err = cmp.Or(err, failure("cuMemGetAddressRange", C.call_cuMemGetAddressRange_v2(&base, &size, C.CUdeviceptr(address))))
		s.Base, s.Size = uint64(base), uint64(size)
		return err
	})
	if err == nil && !s.Contains(address) {
		err = errors.New("the driver knows of no memory there")
	}
	return s, err
}

func inPool(address uint64) bool {
	var pool uint64
	return C.call_cuPointerGetAttribute(unsafe.Pointer(&pool), C.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, C.CUdeviceptr(address)) == 0 && pool != 0
}

// What [Device.Pages] gives besides a number.
const (
	Fixed    = 0  // they stay until the memory is freed
	Unmapped = -1 // some are missing, as while their allocator sleeps
)

// Pages names the pages under some memory. If it is remappable, that is a positive number which
// changes whenever they do.
func (d *Device) Pages(memory []byte) (name int64) {
	start := uint64(addressOf(memory))
	for at := start; at < start+uint64(len(memory)); {
		s, err := d.SegmentAt(at)
		if err != nil {
			return Unmapped
		}
		if !s.Remappable() {
			break
		}
		const odd = 0x9e3779b97f4a7c15
		name, at = int64(((uint64(name)+s.buffer)*odd+s.block)*odd>>1|1), s.Base+s.Size
	}
	return name
}
