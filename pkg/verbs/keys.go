package verbs

import (
	"context"
	"errors"
	"slices"
	"sync"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

const (
	// stripeSize is the least, on average, for which operations are worth
	// registering on every rail.
	stripeSize = 256 << 10
	// An allocation above hugeBacking is registered whole only for a job that
	// moves a fair part of it, and not to reach a few rows of a mapped data set.
	hugeBacking = 8 << 30
)

// jobKeys is a job's keys, on each rail that it may use.
type jobKeys struct {
	job      *transport.Job
	rails    []*rail
	targets  []target             // for each operation, for each rail
	backings []*transport.Backing // in use
	cancel   context.CancelFunc   // of its preparation
}

type target struct {
	remote              uint64 // of the operation's first byte
	localKey, remoteKey uint32
	err                 error
}

// grant is a key that the owner has given.
type grant struct {
	wire.Grant
	id  wire.BufferID
	key wire.Key
}

func newJobKeys(job *transport.Job, rails []*rail) *jobKeys {
	if job.Size/uint64(len(job.Ops)) < stripeSize {
		rails = rails[:1]
	}
	return &jobKeys{job: job, rails: rails, targets: make([]target, len(job.Ops)*len(rails))}
}

func (p *jobKeys) target(op, rail int) *target { return &p.targets[op*len(p.rails)+rail] }

// use returns an operation's backing, kept until the job ends, or nil.
func (p *jobKeys) use(b *transport.Backing) *transport.Backing {
	if last := len(p.backings) - 1; b == nil || last >= 0 && p.backings[last] == b {
		return b
	}
	if !b.Use() {
		return nil
	}
	p.backings = append(p.backings, b)
	return b
}

func (p *jobKeys) release() {
	for _, b := range p.backings {
		b.Done()
	}
	p.backings = nil
}

// fromCaches finds the keys if that takes no registration and no message.
// The caller holds conn.mu.
func (p *jobKeys) fromCaches() bool {
	for i := range p.job.Ops {
		op := &p.job.Ops[i]
		backing := p.use(op.Backing)
		for j, r := range p.rails {
			t := p.target(i, j)
			g, ok := r.cached(op)
			if ok && len(op.Local) > 0 {
				if ok = backing != nil; ok {
					t.localKey, ok = backing.Find(r.nic.device, p.job.Kind == wire.Read)
				}
			}
			if !ok {
				return false
			}
			t.setRemote(op, p.job.Kind, &g.Grant)
		}
	}
	return true
}

func (r *rail) cached(op *transport.Op) (grant, bool) {
	g, ok := r.grants[op.Remote.ID.Slot()]
	return g, ok && g.id == op.Remote.ID && g.key == op.Remote.Key
}

// setRemote checks bounds and access first, since a request that the device refuses breaks its queue pair.
func (t *target) setRemote(op *transport.Op, kind wire.Kind, g *wire.Grant) {
	switch {
	case !op.Remote.Within(g.Size):
		t.err = wire.OutOfBounds.Err()
	case kind == wire.Write && g.Access&wire.Writable == 0:
		t.err = wire.ReadOnly.Err()
	default:
		t.remote, t.remoteKey = g.Address+min(op.Remote.Offset, g.Size-1), g.Key
	}
}

// prepare finds the keys. The owner registers its memory while this process
// does its own, and all the keys come in one round trip.
func (p *jobKeys) prepare(ctx context.Context) {
	localErrs := make([]error, len(p.targets))
	var resolving sync.WaitGroup
	for j, r := range p.rails {
		p.resolve(ctx, &resolving, j, r)
	}
	for i := range p.job.Ops {
		for j, r := range p.rails {
			if op := &p.job.Ops[i]; len(op.Local) > 0 && ctx.Err() == nil {
				p.target(i, j).localKey, localErrs[i*len(p.rails)+j] = p.register(op, r.nic)
			}
		}
	}
	resolving.Wait()
	for i, err := range localErrs {
		if t := &p.targets[i]; t.err == nil && err != nil {
			t.err = unavailable("the local memory cannot be registered: %w", err)
		}
	}
}

// register returns a key for an operation's local memory: its allocation's if
// possible, and otherwise one that ends with the job.
func (p *jobKeys) register(op *transport.Op, n *nic) (uint32, error) {
	writable := p.job.Kind == wire.Read
	if b := p.use(op.Backing); b != nil {
		if key, ok := b.Find(n.device, writable); ok {
			return key, nil
		}
		if b.Size <= hugeBacking || b.Size/1024 <= p.job.Size {
			if key, err := n.register(b, writable); err == nil || b.Size == op.Remote.Size {
				return key, err
			}
		}
	}
	b := p.use(transport.NewBacking(op.Local))
	b.GPU = op.Backing.Device()
	b.Release()
	return n.register(b, writable)
}

// register grants no remote access. It asks for writing even if that is not
// needed yet, so that one registration serves both directions.
func (n *nic) register(b *transport.Backing, writable bool) (uint32, error) {
	mu := &n.registering[b.Address>>12%uintptr(len(n.registering))]
	mu.Lock()
	defer mu.Unlock()
	if key, ok := b.Find(n.device, writable); ok {
		return key, nil
	}
	region, err := n.pin(b.GPU, b.Address, b.Size, uint64(b.Address), ibv.LocalWrite|ibv.Relaxed)
	canWrite := err == nil
	if !canWrite && !writable {
		region, err = n.pin(b.GPU, b.Address, b.Size, uint64(b.Address), ibv.Relaxed)
	}
	if err != nil {
		return 0, err
	}
	b.Add(transport.Registration{Device: n.device, Key: region.LocalKey, Writable: canWrite, Close: region.Close})
	return region.LocalKey, nil
}

// resolve finds each operation's remote key on one rail, starting requests for the keys that it lacks.
func (p *jobKeys) resolve(ctx context.Context, resolving *sync.WaitGroup, j int, r *rail) {
	var wanted []wire.Range
	waiting := map[wire.Range][]int{}
	r.conn.mu.Lock()
	for i := range p.job.Ops {
		op := &p.job.Ops[i]
		if g, ok := r.cached(op); ok {
			p.target(i, j).setRemote(op, p.job.Kind, &g.Grant)
			continue
		}
		buffer := wire.Range{ID: op.Remote.ID, Key: op.Remote.Key}
		if waiting[buffer] == nil {
			wanted = append(wanted, buffer)
		}
		waiting[buffer] = append(waiting[buffer], i)
	}
	r.conn.mu.Unlock()

	for buffers := range slices.Chunk(wanted, wire.MaxGrants) {
		resolving.Go(func() {
			grants, errs := r.requestGrants(ctx, buffers)
			for k, buffer := range buffers {
				for _, i := range waiting[buffer] {
					if t := p.target(i, j); errs[k] != nil {
						t.err = errs[k]
					} else {
						t.setRemote(&p.job.Ops[i], p.job.Kind, &grants[k])
					}
				}
			}
		})
	}
}

// requestGrants asks the owner, and caches the grants by slot: so the cache
// never outgrows the owner's table, however many buffers come and go.
func (r *rail) requestGrants(ctx context.Context, buffers []wire.Range) (grants []wire.Grant, errs []error) {
	var reason string
	err := func() (err error) {
		defer panics.Catch(&err)
		body := []byte{r.remote.NIC}
		for i := range buffers {
			body = buffers[i].Append(body)
		}
		if body, err = r.conn.call(ctx, wire.ResolveMethod, body); err == nil {
			grants, reason, err = wire.ParseGrants(body, len(buffers))
		}
		return err
	}()
	if err != nil {
		if errors.Is(err, link.ErrHungUp) {
			r.conn.Close()
			err = transport.ErrAgain
		}
		return nil, slices.Repeat([]error{err}, len(buffers))
	}
	unregistered := unavailable("the owner's memory cannot be registered: %s", reason)
	r.conn.mu.Lock()
	defer r.conn.mu.Unlock()
	for i, g := range grants {
		switch errs = append(errs, g.Status.Err()); g.Status {
		case wire.OK:
			r.grants[buffers[i].ID.Slot()] = grant{g, buffers[i].ID, buffers[i].Key}
		case wire.Unregistered:
			errs[i] = unregistered
		}
	}
	return grants, errs
}
