package verbs

import (
	"fmt"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fd"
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

// byPeermem registers as for the host's memory, which nvidia_peermem takes only within one segment.
func (n *nic) byPeermem(gpu *cuda.Device) registerFunc {
	return func(address uintptr, size, iova uint64, access ibv.Access) (*ibv.Region, error) {
		if segment, err := gpu.SegmentAt(uint64(address)); err == nil && !segment.Contains(uint64(address)+size-1) {
			return nil, fmt.Errorf("it spans several pieces of an expandable segment, which takes dma-buf, and %s has only nvidia_peermem: "+
				"use NVIDIA's open kernel modules, or turn expandable segments off", n.name)
		}
		return n.device.Register(address, size, iova, access)
	}
}

// preferPCIe improves on a dma-buf that has been proved, where a NIC shares a PCI switch with a
// GPU whose dma-bufs would go round by the CPU.
//
// That is only for exposed memory, whose writers flush. A read into local memory would have its
// completion come by the other path, perhaps before its bytes.
func (n *nic) preferPCIe(gpu *cuda.Device, dmaBuf registerFunc) registerFunc {
	if !gpu.Coherent() || !sysfs.SharesSwitch(n.Port, sysfs.PCI(gpu.PCIAddress)) {
		return dmaBuf
	}
	overPCIe := func(address uintptr, size, iova uint64, access ibv.Access) (*ibv.Region, error) {
		file, offset, err := gpu.DMABufOverPCIe(address, size)
		if err != nil {
			return nil, err
		}
		defer fd.Close(file)
		return n.device.RegisterDMABuf(file, offset, size, iova, access)
	}
	if gpu.WithScratch(func(page []byte) error { return n.prove(overPCIe, gpu, page) }) != nil {
		return dmaBuf
	}
	return func(address uintptr, size, iova uint64, access ibv.Access) (*ibv.Region, error) {
		if access&ibv.RemoteRead != 0 {
			if region, err := overPCIe(address, size, iova, access); err == nil {
				return region, nil
			}
		}
		return dmaBuf(address, size, iova, access)
	}
}
