package cuda

// #include "shim.h"
import "C"

import (
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/panics"
)

// Mark is a point in someone else's stream.
type Mark struct {
	Reached <-chan struct{}
	Err     error // valid once it is reached
}

var errCapturing = fault.Errorf(fault.Invalid,
	"the stream is capturing a CUDA graph, which cannot include monarch_rdma's work: do this outside the capture")

// RefuseCapture fails if a stream is capturing a graph, which querying it or waiting for it would spoil.
func (d *Device) RefuseCapture(stream uintptr) error {
	return d.do(func() error { return refuseCapture(stream) })
}

func refuseCapture(stream uintptr) error {
	var status C.CUstreamCaptureStatus
	err := failure("cuStreamIsCapturing", C.call_cuStreamIsCapturing(C.CUstream(stream), &status))
	if err == nil && status != C.CU_STREAM_CAPTURE_STATUS_NONE {
		return errCapturing
	}
	return err
}

// Mark returns the end of the work now queued on a stream, or nil if there is none.
func (d *Device) Mark(stream uintptr) (mark *Mark, err error) {
	err = d.do(func() error {
		if err := refuseCapture(stream); err != nil {
			return err
		}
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
