package bindings

import (
	"monarch_rdma/pkg/rdma"
	"monarch_rdma/pkg/verbs"
)

// The GIL guards these: no function here releases it.
var (
	backings    = map[int64]rdma.Backing{}
	lastBacking int64
)

// within takes zero for memory whose allocation is not known.
func within(id int64) rdma.Option {
	if id == 0 {
		return rdma.Option{}
	}
	return rdma.Within(backings[id])
}

// NewBacking returns an id for one allocation, on the GPU with that ordinal or, for -1, the host.
func NewBacking(address, size, ordinal int64) (result int64) {
	defer rescue(&result)
	describe := rdma.NewBacking
	if ordinal >= 0 {
		describe = gpu(ordinal).NewBacking
	}
	lastBacking++
	backings[lastBacking] = describe(memory(address, size))
	return lastBacking
}

// ReleaseBacking says that an allocation's pages are going.
func ReleaseBacking(id int64) int64 {
	backings[id].Release()
	delete(backings, id)
	return 0
}

// Registrations is verbs.Registrations.
func Registrations() int64 { return verbs.Registrations() }
