package cuda

// #include "shim.h"
import "C"

import "cmp"

// A call costs microseconds, which is longer than a short copy takes. So those are handed to the
// driver together, though not too many: some drivers have crashed on tens of thousands.
const (
	maxShortCopy   = 256 << 10
	maxShortCopies = 1024
)

// Queue is copies on a stream that waits for no other. They are done in any order.
type Queue struct {
	stream C.CUstream
	err    error
	kept   [][]byte // so that Go neither frees nor moves them

	batches bool
	// The short copies that the driver has yet to be given.
	to, from []C.CUdeviceptr
	sizes    []C.size_t
}

// Batch has f queue copies, and returns once they have all ended. Any stream then
// sees their results.
func (d *Device) Batch(f func(*Queue)) error {
	q := &Queue{stream: <-d.streams, batches: d.batches}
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
		q.flush()
		return cmp.Or(q.err, failure("cuStreamSynchronize", C.call_cuStreamSynchronize(q.stream)))
	})
}

// Copy is a batch of one.
func (d *Device) Copy(dst, src []byte) error { return d.Batch(func(q *Queue) { q.Copy(dst, src) }) }

// Copy queues a copy of memory of which one side, or both, is on a GPU.
func (q *Queue) Copy(dst, src []byte) {
	size := C.size_t(min(len(dst), len(src)))
	if size == 0 {
		return
	}
	q.kept = append(q.kept, dst, src)
	if !q.batches || size > maxShortCopy {
		q.copyAlone(addressOf(dst), addressOf(src), size)
		return
	}
	q.to, q.from, q.sizes = append(q.to, addressOf(dst)), append(q.from, addressOf(src)), append(q.sizes, size)
	if len(q.sizes) == maxShortCopies {
		q.flush()
	}
}

func (q *Queue) copyAlone(to, from C.CUdeviceptr, size C.size_t) {
	if q.err == nil {
		q.err = failure("cuMemcpyAsync", C.call_cuMemcpyAsync(to, from, size, q.stream))
	}
}

// flush queues the short copies: one by one if the driver will not take them together.
func (q *Queue) flush() {
	if count := C.size_t(len(q.sizes)); count < 2 || !C.copy_batch(&q.to[0], &q.from[0], &q.sizes[0], count, q.stream) {
		for i, size := range q.sizes {
			q.copyAlone(q.to[i], q.from[i], size)
		}
	}
	q.to, q.from, q.sizes = q.to[:0], q.from[:0], q.sizes[:0]
}

// CopyBetween is Copy from one of this process's GPUs to another. Unless they have access to each
// other, a plain copy works only on memory from cuMemAlloc.
func (q *Queue) CopyBetween(to *Device, dst []byte, from *Device, src []byte) {
	if size := C.size_t(min(len(dst), len(src))); size > 0 && q.err == nil {
		q.err = failure("cuMemcpyPeerAsync", C.call_cuMemcpyPeerAsync(addressOf(dst), to.context, addressOf(src), from.context, size, q.stream))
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
