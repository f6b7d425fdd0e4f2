package verbs

import (
	"bytes"
	"crypto/rand"
	"log/slog"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

// registerHost is the registerFunc for the host's memory.
func (n *nic) registerHost(address uintptr, size, iova uint64, access ibv.Access) (*ibv.Region, error) {
	if n.host.options().OnDemand && n.pagesOnDemand() {
		access |= ibv.OnDemand
	}
	return n.device.Register(address, size, iova, access)
}

// proveOnDemand reports whether the NIC can page on demand, and warns if not.
func (n *nic) proveOnDemand() bool {
	err := n.copyOnDemand()
	if err != nil {
		n.host.Log(slog.LevelWarn, "%s cannot page on demand (rdma_host_odp), so it pins memory: %v", n.name, err)
	}
	return err == nil
}

// copyOnDemand has the NIC copy random bytes to a page that has never been touched.
func (n *nic) copyOnDemand() error {
	const size = ibv.PageSize
	page, err := n.device.NewPageAt(2*size, provingIOVA, ibv.LocalWrite|ibv.RemoteRead|ibv.OnDemand)
	if err != nil {
		return err
	}
	defer page.Close()
	qp, stop, err := n.loopback()
	if err != nil {
		return err
	}
	defer stop()
	_, _ = rand.Read(page.Bytes[:size]) // never fails
	read := ibv.Request{Local: page.Address + size, LocalKey: page.LocalKey, Remote: page.Address, RemoteKey: page.RemoteKey, Size: size}
	if err = postAndWait(n.host.open, qp, read); err == nil && !bytes.Equal(page.Bytes[:size], page.Bytes[size:]) {
		return cuda.ErrChanged
	}
	return err
}
