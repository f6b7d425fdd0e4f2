package rdma

import (
	"context"
	"log/slog"
	"slices"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/ipc"
	"monarch_rdma/pkg/verbs"
)

// GPU is a CUDA device, in its primary context.
//
// Its memory is passed as a slice made with [unsafe.Slice], which the CPU never
// touches as long as it is exposed [OnGPU], or is [Within] one of the GPU's
// backings. When a transfer has ended, any stream sees its result.
type GPU struct{ device *cuda.Device }

// OpenGPU returns the GPU with that ordinal. The first call loads the driver.
func OpenGPU(ordinal int) (GPU, error) {
	device, err := cuda.Open(ordinal)
	if err != nil {
		return GPU{}, fault.Errorf(fault.Unavailable, "cannot use GPU %d: %w", ordinal, err)
	}
	return GPU{device}, nil
}

// NewBacking is [NewBacking] for an allocation on the GPU.
func (g GPU) NewBacking(allocation []byte) Backing {
	b := NewBacking(allocation)
	b.backing.GPU = g.device
	return b
}

// OnGPU says that the memory is that GPU's. Whatever was queued to fill it has to
// have ended.
func OnGPU(g GPU) ExposeOption { return func(e *exposure) { e.gpu = g.device } }

// After has later runs wait, within their timeouts, for the work that is now queued
// on a stream of the GPU: a CUstream, or zero for the default one.
func (a *Action) After(g GPU, stream uintptr) error {
	mark, err := g.device.Mark(stream)
	if mark != nil {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.marks = append(a.marks, mark)
	}
	return err
}

// pendingMarks returns what a run has to wait for. The caller holds a.mu.
func (a *Action) pendingMarks() []*cuda.Mark {
	a.marks = slices.DeleteFunc(a.marks, func(mark *cuda.Mark) bool { return isClosed(mark.Reached) && mark.Err == nil })
	return slices.Clone(a.marks)
}

// awaitMarks aborts the transfer if the work before it has failed.
func (t *Transfer) awaitMarks(ctx context.Context, marks []*cuda.Mark) {
	for _, mark := range marks {
		if await(ctx, mark.Reached) && mark.Err != nil {
			t.abort(mark.Err)
		}
	}
}

func gpusOf(op *transport.Op, remote wire.GPU) transport.GPUs {
	return transport.GPUs{Local: op.Backing.Device().Number(), Remote: remote}
}

// between returns the routes between two places, given those between the hosts.
func (p *peer) between(gpus transport.GPUs) *peer {
	if gpus == (transport.GPUs{}) {
		return p
	}
	other, ok := p.byGPUs.Load(gpus)
	if !ok {
		other, _ = p.byGPUs.LoadOrStore(gpus, &peer{contact: p.contact, gpus: gpus, dialers: newDialers(map[wire.Routes]transport.Dialer{
			wire.IPC: ipc.NewDialer(gpus), wire.Verbs: verbs.NewDialer(p.manager.verbs, gpus), wire.Staged: p.stages.Dialer(gpus),
		})})
	}
	return other.(*peer)
}

// narrow returns the routes that can join the peer's two places, of some that both sides have.
func (p *peer) narrow(routes wire.Routes) wire.Routes {
	switch {
	case p.gpus == transport.GPUs{}:
		return routes &^ (wire.IPC | wire.Staged)
	case p.gpus.Local == 0 || p.gpus.Remote == 0:
		return routes&wire.Verbs | wire.Staged
	}
	return routes&(wire.IPC|wire.Verbs) | wire.Staged
}

// noteStaging logs the first read, and the first write, that is staged for a GPU.
func (m *Manager) noteStaging(kind wire.Kind, why func() string) {
	if noted := &m.staged[kind]; !noted.Load() && !noted.Swap(true) {
		m.logWith(slog.LevelInfo, "a "+kind.String()+" of GPU memory is staged through the host, which is slower ("+why()+")",
			slog.String("staged", kind.String()))
	}
}
