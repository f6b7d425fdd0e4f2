package cuda

// #include "shim.h"
import "C"

import (
	"cmp"

	"monarch_rdma/internal/panics"
)

// Queue is copies on a stream that waits for no other.
type Queue struct {
	stream C.CUstream
	err    error
	kept   [][]byte // so that Go neither frees nor moves them
}

// Batch has f queue copies, and returns once they have all ended. Any stream then
// sees their results.
func (d *Device) Batch(f func(*Queue)) error {
	q := &Queue{stream: <-d.streams}
	defer func() { d.streams <- q.stream }()
	return d.do(func() error {
		if q.stream == 0 {
			var created C.CUstream
			if err := failure("cuStreamCreate", C.call_cuStreamCreate(&created, C.CU_STREAM_NON_BLOCKING)); err != nil {
				return err
			}
			q.stream = created
		}
		f(q)
		return cmp.Or(q.err, failure("cuStreamSynchronize", C.call_cuStreamSynchronize(q.stream)))
	})
}

// Copy is a batch of one.
func (d *Device) Copy(dst, src []byte) error { return d.Batch(func(q *Queue) { q.Copy(dst, src) }) }

// Copy queues a copy of memory of which one side, or both, is on a GPU.
func (q *Queue) Copy(dst, src []byte) {
	if size := min(len(dst), len(src)); size > 0 && q.err == nil {
		q.kept = append(q.kept, dst, src)
		q.err = failure("cuMemcpyAsync", C.call_cuMemcpyAsync(addressOf(dst), addressOf(src), C.size_t(size), q.stream))
	}
}

// Rows is memory in which rows start Pitch bytes apart, at least their width.
type Rows struct {
	Memory []byte
	Pitch  int64
}

// CopyRows copies rows between the GPU and the host, and touches nothing between them.
func (q *Queue) CopyRows(gpu, host Rows, width, height int64, toGPU bool) {
	if q.err != nil {
		return
	}
	q.kept = append(q.kept, host.Memory)
	c := C.struct_CUDA_MEMCPY2D_st{WidthInBytes: C.size_t(width), Height: C.size_t(height)}
	if toGPU {
		c.dstMemoryType, c.dstDevice, c.dstPitch = C.CU_MEMORYTYPE_DEVICE, addressOf(gpu.Memory), C.size_t(gpu.Pitch)
		c.srcMemoryType, c.srcHost, c.srcPitch = C.CU_MEMORYTYPE_HOST, C.uintptr_t(addressOf(host.Memory)), C.size_t(host.Pitch)
	} else {
		c.srcMemoryType, c.srcDevice, c.srcPitch = C.CU_MEMORYTYPE_DEVICE, addressOf(gpu.Memory), C.size_t(gpu.Pitch)
		c.dstMemoryType, c.dstHost, c.dstPitch = C.CU_MEMORYTYPE_HOST, C.uintptr_t(addressOf(host.Memory)), C.size_t(host.Pitch)
	}
	q.err = failure("cuMemcpy2DAsync", C.call_cuMemcpy2DAsync_v2(&c, q.stream))
}

// Mark is a point in someone else's stream.
type Mark struct {
	Reached <-chan struct{}
	Err     error // valid once it is reached
}

// Mark returns the end of the work now queued on a stream, or nil if there is none.
func (d *Device) Mark(stream uintptr) (mark *Mark, err error) {
	err = d.do(func() error {
		if result := C.call_cuStreamQuery(C.CUstream(stream)); result != C.CUDA_ERROR_NOT_READY {
			return failure("cuStreamQuery", result)
		}
		var event C.CUevent
		if err := failure("cuEventCreate", C.call_cuEventCreate(&event, C.CU_EVENT_BLOCKING_SYNC|C.CU_EVENT_DISABLE_TIMING)); err != nil {
			return err
		}
		if err := failure("cuEventRecord", C.call_cuEventRecord(event, C.CUstream(stream))); err != nil {
			C.call_cuEventDestroy_v2(event)
			return err
		}
		mark = d.watch(stream, event)
		return nil
	})
	return mark, err
}

// watch waits for a stream's marks one after another, so that they take one thread between them.
func (d *Device) watch(stream uintptr, event C.CUevent) *Mark {
	reached := make(chan struct{})
	mark := &Mark{Reached: reached}
	before, _ := d.lastMarks.Swap(stream, mark)
	panics.Go(func() {
		defer close(reached)
		defer d.lastMarks.CompareAndDelete(stream, mark)
		if before != nil {
			<-before.(*Mark).Reached
		}
		mark.Err = d.do(func() error {
			defer C.call_cuEventDestroy_v2(event)
			return failure("cuEventSynchronize", C.call_cuEventSynchronize(event))
		})
	})
	return mark
}

// FlushWrites makes what a NIC has written visible to kernels, on a device that asks for that.
func (d *Device) FlushWrites() error {
	if d == nil || !d.flushes {
		return nil
	}
	return d.do(func() error {
		return failure("cuFlushGPUDirectRDMAWrites",
			C.call_cuFlushGPUDirectRDMAWrites(C.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, C.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES))
	})
}
