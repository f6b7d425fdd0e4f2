package rdma

import (
	"context"
	"slices"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/transfer"
)

// GPU is a CUDA device, in its primary context.
//
// Its memory is passed as a slice made with [unsafe.Slice], which the CPU never
// touches as long as it is exposed [OnGPU], or is [Within] one of the GPU's
// backings. When a transfer has ended, any stream sees its result.
type GPU struct{ device *cuda.Device }

// OpenGPU returns the GPU with that ordinal. The first call loads the driver.
func OpenGPU(ordinal int) (GPU, error) {
	device, err := cuda.Open(ordinal)
	if err != nil {
		return GPU{}, fault.Errorf(fault.Unavailable, "cannot use GPU %d: %w", ordinal, err)
	}
	return GPU{device}, nil
}

// NewBacking is [NewBacking] for an allocation on the GPU.
func (g GPU) NewBacking(allocation []byte) Backing {
	b := NewBacking(allocation)
	b.backing.GPU = g.device
	return b
}

// OnGPU says that the memory is that GPU's. Whatever was queued to fill it has to
// have ended.
func OnGPU(g GPU) ExposeOption { return func(e *exposure) { e.gpu = g.device } }

// After has later runs wait, within their timeouts, for the work that is now queued
// on a stream of the GPU: a CUstream, or zero for the default one. It refuses a stream
// that is capturing a graph.
func (a *Action) After(g GPU, stream uintptr) error {
	mark, err := g.device.Mark(stream)
	if mark != nil {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.marks = append(a.marks, mark)
	}
	return err
}

// pendingMarks returns what a run has to wait for. The caller holds a.mu.
func (a *Action) pendingMarks() []*cuda.Mark {
	a.marks = slices.DeleteFunc(a.marks, func(mark *cuda.Mark) bool { return isClosed(mark.Reached) && mark.Err == nil })
	return slices.Clone(a.marks)
}

// awaitMarks waits for GPU work. If that has failed, it aborts the transfer that ctx belongs to.
func awaitMarks(ctx context.Context, marks []*cuda.Mark) {
	for _, mark := range marks {
		if await(ctx, mark.Reached) && mark.Err != nil {
			transfer.From(ctx).Abort(mark.Err)
		}
	}
}
