package stage

import (
	"runtime"
	"sync"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// buffer is the memory of a stage, an owner's or a holder's own.
type buffer struct {
	bytes   []byte
	backing *transport.Backing
	unpin   func() // nil until a GPU has used it
}

var (
	buffers = sync.Pool{New: func() any {
		b := &buffer{bytes: make([]byte, wire.StageSize)}
		b.backing = transport.NewBacking(b.bytes)
		runtime.AddCleanup(b, (*transport.Backing).Release, b.backing)
		return b
	}}
	// Pinning takes longer than a copy, and can stall the GPU; so a few stay pinned.
	pinned = make(chan *buffer, 32)
)

func takeBuffer() *buffer {
	select {
	case b := <-pinned:
		return b
	default:
		return buffers.Get().(*buffer)
	}
}

func (b *buffer) give() {
	if b.unpin != nil {
		select {
		case pinned <- b:
			return
		default:
			b.unpin()
			b.unpin = nil
		}
	}
	buffers.Put(b)
}

// batch is [cuda.Device.Batch] for copies to or from the buffer.
func (b *buffer) batch(gpu *cuda.Device, f func(*cuda.Queue)) error {
	if b.unpin == nil {
		b.unpin, _ = gpu.Pin(b.bytes) // without that they are only slower
	}
	return gpu.Batch(f)
}

// directed returns a copy's destination and source.
func directed(memory, stage []byte, toMemory bool) (dst, src []byte) {
	if toMemory {
		return memory, stage
	}
	return stage, memory
}
