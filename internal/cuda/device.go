// Package cuda is the CUDA driver, loaded when the first GPU is opened.
//
// A GPU's memory is a []byte here, as any other is, but the CPU faults on it:
// whatever holds such a slice also holds its Device.
package cuda

/*
#cgo LDFLAGS: -ldl
#include "shim.h"
*/
import "C"

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"

	"monarch_rdma/internal/wire"
)

var load = sync.OnceValue(func() error {
	if problem := C.load_driver(); problem != nil {
		return errors.New(C.GoString(problem))
	}
	return failure("cuInit", C.call_cuInit(0))
})

func failure(call string, result C.CUresult) error {
	if result == 0 {
		return nil
	}
	var text *C.char
	C.call_cuGetErrorString(result, &text)
	return fmt.Errorf("%s: %s (CUDA error %d)", call, C.GoString(text), result)
}

// PageSize is the size of a device's sample and of its scratch memory.
const PageSize = 4096

// maxStreams bounds the batches under way on a GPU, each of which takes a thread.
const maxStreams = 16

// Device is a GPU's primary context, which torch uses too. It is never closed.
type Device struct {
	// PCIAddress is its name in sysfs.
	PCIAddress string
	// MaxPitch is the longest stride that [Queue.CopyRows] takes.
	MaxPitch int64
	// Sample is memory that always holds SampleBytes, for others to prove a path with.
	Sample, SampleBytes []byte

	number  wire.GPU
	device  C.CUdevice
	context C.CUcontext
	size    uint64 // of all its memory
	batches bool   // short copies may go to the driver together
	flushes bool   // a NIC's writes need flushing, and can be

	streams   chan C.CUstream // idle, or zero until first used
	lastMarks sync.Map        // a user's stream to its newest *Mark, until that is reached

	scratching sync.Mutex
	scratch    []byte
}

var (
	opening sync.Mutex
	devices [wire.MaxGPU + 1]atomic.Pointer[Device]
	first   atomic.Pointer[Device]
)

// Opened returns a GPU that has been opened, or nil.
func Opened(number wire.GPU) *Device {
	if number > wire.MaxGPU {
		return nil
	}
	return devices[number].Load()
}

// First returns the first GPU that was opened, or nil.
func First() *Device { return first.Load() }

// Number names the GPU to other processes. A nil Device stands for the host.
func (d *Device) Number() wire.GPU {
	if d == nil {
		return 0
	}
	return d.number
}

// Open returns the GPU with that ordinal, once bytes have gone there and back.
func Open(ordinal int) (*Device, error) {
	if ordinal < 0 || ordinal >= wire.MaxGPU {
		return nil, fmt.Errorf("an ordinal is from 0 to %d", wire.MaxGPU-1)
	}
	opening.Lock()
	defer opening.Unlock()
	if d := devices[ordinal+1].Load(); d != nil {
		return d, nil
	}
	device, err := get(ordinal)
	if err != nil {
		return nil, err
	}
	var context C.CUcontext
	if err := failure("cuDevicePrimaryCtxRetain", C.call_cuDevicePrimaryCtxRetain(&context, device)); err != nil {
		return nil, err
	}
	var size C.size_t
	if err := failure("cuDeviceTotalMem", C.call_cuDeviceTotalMem_v2(&size, device)); err != nil {
		return nil, err
	}
	d := &Device{
		PCIAddress: pciAddress(device), MaxPitch: attribute(device, C.CU_DEVICE_ATTRIBUTE_MAX_PITCH),
		number: wire.GPU(ordinal + 1), device: device, context: context, size: uint64(size), streams: make(chan C.CUstream, maxStreams),
		flushes: attribute(device, C.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) < C.CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER &&
			attribute(device, C.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)&C.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST != 0,
	}
	for range maxStreams {
		d.streams <- 0
	}
	if err := d.prove(); err != nil {
		return nil, err
	}
	devices[d.number].Store(d)
	first.CompareAndSwap(nil, d)
	return d, nil
}

func get(ordinal int) (device C.CUdevice, err error) {
	if err = load(); err == nil {
		err = failure("cuDeviceGet", C.call_cuDeviceGet(&device, C.int(ordinal)))
	}
	return device, err
}

// attribute is zero if the driver does not know it.
func attribute(device C.CUdevice, which C.CUdevice_attribute) int64 {
	var value C.int
	C.call_cuDeviceGetAttribute(&value, which, device)
	return int64(value)
}

func pciAddress(device C.CUdevice) string {
	var id [32]C.char
	C.call_cuDeviceGetPCIBusId(&id[0], C.int(len(id)-1), device)
	return strings.ToLower(C.GoString(&id[0]))
}

func (d *Device) prove() error {
	own, err := d.Allocate(2 << 20) // a smaller one would share its block, which is what IPC hands over
	if err != nil {
		return err
	}
	d.Sample, d.scratch, d.SampleBytes = own[:PageSize], own[1<<20:][:PageSize], make([]byte, PageSize)
	_, _ = rand.Read(d.SampleBytes) // never fails
	if err = d.Copy(d.Sample, d.SampleBytes); err == nil {
		err = d.Check(d.Sample, d.SampleBytes)
	}
	if err != nil {
		_ = d.Free(own)
		return err
	}
	d.batches = true
	d.batches = d.WithScratch(d.copySampleInHalves) == nil
	return nil
}

func (d *Device) copySampleInHalves(page []byte) error {
	if err := d.Batch(func(q *Queue) {
		q.Copy(page, d.Sample[:PageSize/2])
		q.Copy(page[PageSize/2:], d.Sample[PageSize/2:])
	}); err != nil {
		return err
	}
	return d.Check(page, d.SampleBytes)
}

// ErrChanged is the failure of a path's proof that has moved the wrong bytes.
var ErrChanged = errors.New("a test transfer came back changed")

// Check compares the GPU's memory with what it should hold.
func (d *Device) Check(memory, want []byte) error {
	got := make([]byte, len(memory))
	err := d.Copy(got, memory)
	if err == nil && !bytes.Equal(got, want) {
		return ErrChanged
	}
	return err
}

// WithScratch lends a page of zeros on the GPU, to prove a path with.
func (d *Device) WithScratch(f func(page []byte) error) error {
	d.scratching.Lock()
	defer d.scratching.Unlock()
	if err := d.Copy(d.scratch, make([]byte, PageSize)); err != nil {
		return err
	}
	return f(d.scratch)
}

// do runs f in the device's context, and leaves the thread as it was.
func (d *Device) do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := failure("cuCtxPushCurrent", C.call_cuCtxPushCurrent_v2(d.context)); err != nil {
		return err
	}
	defer C.call_cuCtxPopCurrent_v2(new(C.CUcontext))
	// Or these calls would spoil a graph that another thread is capturing.
	mode := C.CUstreamCaptureMode(C.CU_STREAM_CAPTURE_MODE_RELAXED)
	C.call_cuThreadExchangeStreamCaptureMode(&mode)
	defer C.call_cuThreadExchangeStreamCaptureMode(&mode)
	return f()
}

// Description is what the driver says of a GPU.
type Description struct {
	Name       string `json:"name"`
	PCIAddress string `json:"pci_address"`
	DMABuf     bool   `json:"dma_buf"`
}

// Describe lists the GPUs without opening any.
func Describe() (all []Description, err error) {
	var count C.int
	if err = load(); err == nil {
		err = failure("cuDeviceGetCount", C.call_cuDeviceGetCount(&count))
	}
	for ordinal := range int(count) {
		device, err := get(ordinal)
		if err != nil {
			return all, err
		}
		var name [128]C.char
		C.call_cuDeviceGetName(&name[0], C.int(len(name)-1), device)
		all = append(all, Description{C.GoString(&name[0]), pciAddress(device), attribute(device, C.CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0})
	}
	return all, err
}
