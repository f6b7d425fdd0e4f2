package verbs

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/transport"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

// A registerFunc registers memory with one NIC.
type registerFunc func(address uintptr, size, iova uint64, access ibv.Access) (*ibv.Region, error)

// proof is what a registerFunc has been proved for.
type proof struct {
	gpu      *cuda.Device
	noDMABuf bool
}

var errDMABufOff = errors.New("it is off: see rdma_disable_dmabuf, or NCCL_DMABUF_ENABLE")

// registerFuncFor returns how the NIC registers a GPU's memory, or the host's: by dma-buf, or
// else as it would the host's, which works where nvidia_peermem is loaded.
func (n *nic) registerFuncFor(gpu *cuda.Device) (registerFunc, error) {
	if gpu == nil {
		return n.registerHost, nil
	}
	key := proof{gpu, n.host.options().NoDMABuf}
	if proved, ok := n.registerFuncs.Load(key); ok {
		return proved.(registerFunc), nil
	}
	dmaBuf := func(address uintptr, size, iova uint64, access ibv.Access) (*ibv.Region, error) {
		if key.noDMABuf {
			return nil, errDMABufOff
		}
		file, offset, err := gpu.DMABuf(address, size)
		if err != nil {
			return nil, err
		}
		defer fd.Close(file)
		return n.device.RegisterDMABuf(file, offset, size, iova, access)
	}
	var problems []any
	for i, w := range []registerFunc{dmaBuf, n.byPeermem(gpu)} {
		err := gpu.WithScratch(func(page []byte) error { return n.prove(w, gpu, page) })
		if isDMABuf := i == 0; isDMABuf && err == nil {
			w = n.preferPCIe(gpu, w)
		}
		if err == nil {
			n.registerFuncs.Store(key, w)
			return w, nil
		}
		problems = append(problems, err)
	}
	return nil, fmt.Errorf("no GPUDirect to %v, by dma-buf (%v) or by nvidia_peermem (%v)", gpu.Number(), problems[0], problems[1])
}

// pin registers memory, which may be on a GPU.
func (n *nic) pin(gpu *cuda.Device, address uintptr, size, iova uint64, access ibv.Access) (*ibv.Region, error) {
	if err := checkStays(gpu, address, access); err != nil {
		return nil, err
	}
	register, err := n.registerFuncFor(gpu)
	if err != nil {
		return nil, err
	}
	return register(address, size, iova, access)
}

// prove has the NIC carry random bytes to a page of a GPU and back, between two
// queue pairs of its own. It only reads, since not every device can write.
func (n *nic) prove(register registerFunc, gpu *cuda.Device, page []byte) error {
	const size, access, iova = cuda.PageSize, ibv.LocalWrite | ibv.RemoteRead, provingIOVA
	there, err := register(transport.AddressOf(page), size, iova, access)
	if err != nil {
		return err
	}
	defer func() { _ = there.Close() }()
	here, err := n.device.NewPage(2*size, access)
	if err != nil {
		return err
	}
	defer here.Close()
	qp, stop, err := n.loopback()
	if err != nil {
		return err
	}
	defer stop()

	sent, received := here.Bytes[:size], here.Bytes[size:]
	_, _ = rand.Read(sent) // never fails
	for _, read := range []ibv.Request{
		{Local: iova, LocalKey: there.LocalKey, Remote: here.Address, RemoteKey: here.RemoteKey, Size: size},
		{Local: here.Address + size, LocalKey: here.LocalKey, Remote: iova, RemoteKey: there.RemoteKey, Size: size},
	} {
		if err := postAndWait(context.Background(), qp, read); err != nil {
			return err
		}
	}
	if !bytes.Equal(sent, received) {
		return cuda.ErrChanged
	}
	return gpu.Check(page, sent)
}

// loopback returns a queue pair that is connected to the same NIC.
func (n *nic) loopback() (qp *ibv.QueuePair, stop func(), err error) {
	port, err := n.port(n.host.options())
	if err != nil {
		return nil, nil, err
	}
	target, err := n.device.NewTarget(port)
	if err != nil {
		return nil, nil, err
	}
	if qp, err = n.device.NewInitiator(port, 4); err != nil {
		destroy(target)
		return nil, nil, err
	}
	stop = func() {
		destroy(qp)
		destroy(target)
	}
	if err = target.Connect(qp.Endpoint); err == nil {
		err = qp.Connect(target.Endpoint)
	}
	if err != nil {
		stop()
	}
	return qp, stop, err
}
