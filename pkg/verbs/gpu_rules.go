package verbs

import (
	"monarch_rdma/internal/cuda"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

// checkStays refuses remote access to memory whose pages may be replaced. Holders keep their keys,
// so they would go on using the old pages.
func checkStays(gpu *cuda.Device, address uintptr, access ibv.Access) error {
	if gpu == nil || access&ibv.RemoteRead == 0 {
		return nil
	}
	segment, err := gpu.SegmentAt(uint64(address))
	if err == nil && segment.Remappable() {
		return cuda.ErrRemappable
	}
	return err
}
