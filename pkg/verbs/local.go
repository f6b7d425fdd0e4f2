package verbs

import (
	"context"

	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

// An allocation above hugeBacking is registered by windows only for a job that
// moves a fair part of it, and not to reach a few rows of a mapped data set.
const hugeBacking = 8 << 30

// localPart is what one registration of local memory covers.
type localPart struct {
	nic      *nic
	backing  *transport.Backing
	writable bool
	span
}

// localPart returns the window of an allocation that an operation lies in.
func (p *jobKeys) localPart(op *transport.Op, b *transport.Backing, n *nic) localPart {
	part := localPart{n, b, p.job.Kind == wire.Read, span{0, b.Size}}
	if window := n.host.window; b.Size > window {
		part.span = windowAt(uint64(transport.AddressOf(op.Local)-b.Address), window, b.Size)
	}
	return part
}

func (l localPart) find() (key uint32, ok bool) {
	return l.backing.Find(deviceSpan{l.nic.device, l.span}, l.writable)
}

// register grants no remote access. It asks for writing even if that is not
// needed yet, so that one registration serves both directions.
func (l localPart) register() (uint32, error) {
	n, b, id := l.nic, l.backing, deviceSpan{l.nic.device, l.span}
	defer n.host.registrar.lock(b, id)()
	if key, ok := l.find(); ok {
		return key, nil
	}
	address := b.Address + uintptr(l.offset)
	region, err := n.pin(b.GPU, address, l.size, uint64(address), ibv.LocalWrite|ibv.Relaxed)
	canWrite := err == nil
	if !canWrite && !l.writable {
		region, err = n.pin(b.GPU, address, l.size, uint64(address), ibv.Relaxed)
	}
	if err != nil {
		return 0, err
	}
	b.Add(transport.Registration{Device: id, Key: region.LocalKey, Writable: canWrite, Close: region.Close})
	return region.LocalKey, nil
}

// localWork is registrations to make together, and what waits for each.
type localWork struct {
	parts   []localPart
	waiting map[localPart][]railOp
}

func (w *localWork) add(part localPart, u railOp) {
	if w.waiting == nil {
		w.waiting = map[localPart][]railOp{}
	}
	if w.waiting[part] == nil {
		w.parts = append(w.parts, part)
	}
	w.waiting[part] = append(w.waiting[part], u)
}

// register finds keys for operations' local memory: their allocations' if possible, and
// otherwise ones that end with the job. It returns the errors of those that have none.
func (p *jobKeys) register(ctx context.Context, uses []railOp) map[railOp]error {
	var kept, temporary localWork
	addTemporary := func(u railOp) {
		op := &p.job.Ops[u.op]
		b := p.use(transport.NewBacking(op.Local))
		b.GPU = op.Backing.Device()
		b.Release()
		temporary.add(localPart{p.rails[u.rail].nic, b, p.job.Kind == wire.Read, span{0, b.Size}}, u)
	}
	for _, u := range uses {
		op := &p.job.Ops[u.op]
		if len(op.Local) == 0 {
			continue
		}
		if b := p.use(op.Backing); b != nil {
			part := p.localPart(op, b, p.rails[u.rail].nic)
			if _, found := part.find(); found || b.Size <= hugeBacking || b.Size/1024 <= p.job.Size {
				kept.add(part, u)
				continue
			}
		}
		addTemporary(u)
	}
	failures := map[railOp]error{}
	p.registerAll(ctx, &kept, func(u railOp, part localPart, err error) {
		if part.size == p.job.Ops[u.op].Remote.Size {
			failures[u] = err
		} else {
			addTemporary(u)
		}
	})
	p.registerAll(ctx, &temporary, func(u railOp, _ localPart, err error) { failures[u] = err })
	return failures
}

func (p *jobKeys) registerAll(ctx context.Context, work *localWork, failed func(railOp, localPart, error)) {
	keys := make([]uint32, len(work.parts))
	errs := p.conn.host.registrar.each(ctx, len(keys), func(i int) (err error) {
		keys[i], err = work.parts[i].register()
		return err
	})
	for i, part := range work.parts {
		for _, u := range work.waiting[part] {
			if p.target(u.op, u.rail).localKey = keys[i]; errs[i] != nil {
				failed(u, part, errs[i])
			}
		}
	}
}
