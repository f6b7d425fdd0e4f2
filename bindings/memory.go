package bindings

import (
	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
	"monarch_rdma/pkg/verbs"
)

// gpus is those that have been opened, by ordinal. The host's ordinal is -1.
var gpus table[rdma.GPU]

// OpenGPU has to succeed before any other use of an ordinal. Its value is whether the GPU has dma-buf.
func OpenGPU(ticket int64, timeout float64, ordinal int64) (int64, error) { //nolint:revive // gopy needs every parameter named
	return inBackground(ticket, func() (any, error) {
		g, err := rdma.OpenGPU(int(ordinal))
		if err != nil {
			return nil, err
		}
		gpus.set(ordinal, g)
		return deviceOf(ordinal).HasDMABuf(), nil
	})
}

// deviceOf takes the ordinal of a GPU that is open.
func deviceOf(ordinal int64) *cuda.Device { return cuda.Opened(wire.GPU(ordinal + 1)) }

// Pages is [cuda.Device.Pages].
func Pages(address, size, ordinal int64) (int64, error) {
	return number(func() (int64, error) { return deviceOf(ordinal).Pages(memory(address, size)), nil })
}

// RefuseCapture is [cuda.Device.RefuseCapture].
func RefuseCapture(ordinal, stream int64) (int64, error) {
	return nothing(func() error { return deviceOf(ordinal).RefuseCapture(uintptr(stream)) })
}

// After is [rdma.Action.After], for an action or a plan.
func After(id, ordinal, stream int64) (int64, error) {
	return nothing(func() error {
		return object[interface {
			After(rdma.GPU, uintptr) error
		}](id).After(gpus.get(ordinal), uintptr(stream))
	})
}

// NewBacking returns an object for one allocation, to be freed as its pages go.
func NewBacking(address, size, ordinal int64) (int64, error) {
	return number(func() (int64, error) {
		if ordinal >= 0 {
			return objects.add(gpus.get(ordinal).NewBacking(memory(address, size))), nil
		}
		return objects.add(rdma.NewBacking(memory(address, size))), nil
	})
}

// backingOf takes zero for memory whose allocation is not known.
func backingOf(id int64) rdma.Backing {
	if id == 0 {
		return rdma.Backing{}
	}
	return object[rdma.Backing](id)
}

// Registrations is [verbs.Registrations].
func Registrations() (int64, error) { return verbs.Registrations(), nil }

// NewShared returns an object of shared memory, and its address.
func NewShared(size int64) (string, error) {
	return document(func() (any, error) {
		s, err := rdma.NewShared(int(size))
		if err != nil {
			return nil, err
		}
		return []int64{objects.add(s), int64(transport.AddressOf(s.Bytes()))}, nil
	})
}
