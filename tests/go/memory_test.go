package rdma_test

import (
	"bytes"
	"math/rand/v2"
	"os"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/pkg/rdma"
)

// useGPU puts the other process's buffers on a GPU, and in the chaos test half of all memory.
var useGPU = os.Getenv("RDMA_TEST_GPU") != ""

// pattern returns bytes that depend on the seed and on their place.
func pattern(size int, seed uint64) []byte {
	b := make([]byte, size)
	period := b[:min(size, 65_521)]
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)}).Read(period)
	for filled := len(period); filled < size; filled *= 2 {
		copy(b[filled:], b[:filled])
	}
	return b
}

// guarded is memory between two runs of bytes that nothing may change.
type guarded []byte

var guard = bytes.Repeat([]byte{0xa5}, 64)

func newGuarded(contents []byte) guarded { return bytes.Join([][]byte{guard, contents, guard}, nil) }
func (g guarded) inner() []byte          { return g[len(guard) : len(g)-len(guard)] }
func (g guarded) intact() bool           { return bytes.HasPrefix(g, guard) && bytes.HasSuffix(g, guard) }

// placed is guarded memory wherever it may lie.
type placed struct {
	guarded
	device *cuda.Device // nil on the host
	gpu    rdma.GPU
	free   func()
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func place(contents []byte, shared, onGPU bool) placed {
	g := newGuarded(contents)
	switch {
	case onGPU:
		device := must(cuda.Open(0))
		memory := must(device.Allocate(len(g)))
		must(0, device.Copy(memory, g))
		return placed{memory, device, must(rdma.OpenGPU(0)), func() { must(0, device.Free(memory)) }}
	case shared:
		s := must(rdma.NewShared(len(g)))
		copy(s.Bytes(), g)
		return placed{guarded: s.Bytes(), free: s.Free}
	}
	return placed{guarded: g, free: func() {}}
}

// load returns the memory as the CPU can see it.
func (p placed) load() guarded {
	if p.device == nil {
		return p.guarded
	}
	g := make(guarded, len(p.guarded))
	must(0, p.device.Copy(g, p.guarded))
	return g
}

func (p placed) fill(with byte) {
	if contents := bytes.Repeat([]byte{with}, len(p.inner())); p.device == nil {
		copy(p.inner(), contents)
	} else {
		must(0, p.device.Copy(p.inner(), contents))
	}
}
