package bindings

import (
	"sync"

	"monarch_rdma/pkg/rdma"
)

var gpus sync.Map // ordinal to rdma.GPU

// gpu takes the ordinal of one that has been opened.
func gpu(ordinal int64) rdma.GPU {
	g, _ := gpus.Load(ordinal)
	return g.(rdma.GPU)
}

// WaitOpenGPU has to come before any other use of an ordinal.
func WaitOpenGPU(ordinal int64) (result int64) {
	defer rescue(&result)
	g, err := rdma.OpenGPU(int(ordinal))
	if err == nil {
		gpus.Store(ordinal, g)
	}
	return fail(err)
}

// After is Action.After.
func After(id, ordinal, stream int64) (result int64) {
	defer rescue(&result)
	return fail(actions[id].After(gpu(ordinal), uintptr(stream)))
}
