package rdma_test

import (
	"context"
	"errors"
	"hash/crc32"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/pkg/rdma"
)

// Publication is one version of one rank of a Blueprint.
type Publication struct {
	Blueprint
	ID      uint64 // of the rank's versions, once it has been exposed
	Rank    int
	Version int64
	Fails   bool
	Moves   bool // to new memory, as it has to if the tensors are others
	GPU     bool
}

// publisher is a rank in the process that owns it. The test calls it from one goroutine at a time.
type publisher struct {
	mu     sync.Mutex
	owner  *rdma.ModelOwner
	memory []placed
}

var publishers sync.Map // by Publication.ID

// arrayIn makes an array's Data that memory.
func arrayIn(a rdma.Array, g placed) rdma.Array {
	if a.Data = g.inner(); g.device != nil {
		a.Backing = g.gpu.NewBacking(g.guarded)
	}
	return a
}

// allocate puts the tensors in new memory. Those that are exposed are freed by their drops.
func (r *publisher) allocate(m *rdma.Manager, p *Publication) (tensors []rdma.Named[rdma.Tensor], originals []rdma.Original) {
	r.memory = nil
	for at, t := range p.Tensors {
		a := p.shard(at, p.Rank, p.Version)
		g := placeUnwatched(a.Data, false, p.GPU)
		if r.memory = append(r.memory, g); p.Copies > 0 {
			originals = append(originals, rdma.Original{Key: t.Key, Array: arrayIn(a, g)})
			continue
		}
		a.Data = g.inner()
		tensor := exposeTensorOn(os.Getenv(childVariable), m, a, rdma.OnGPU(g.gpu), rdma.OnRelease(func(uint64) { g.free() }))
		tensors = append(tensors, rdma.Named[rdma.Tensor]{Key: t.Key, Value: tensor})
	}
	return tensors, originals
}

func freeAll(memories []placed) {
	for _, g := range memories {
		g.free()
	}
}

func (c *Child) StartPublishing(p Publication, handle *rdma.Model) (err error) {
	r, options := new(publisher), rdma.ModelOptions{Version: p.Version}
	if tensors, originals := r.allocate(c.manager, &p); p.Copies == 0 {
		r.owner, err = c.manager.ExposeModel(tensors, options)
	} else {
		r.owner, err = c.manager.ExposeSnapshots(context.Background(), originals, p.Copies, options, rdma.OnRelease(func(id uint64) {
			publishers.Delete(id)
			go func() {
				r.mu.Lock()
				defer r.mu.Unlock()
				freeAll(r.memory)
			}()
		}))
	}
	if err == nil {
		*handle = r.owner.Model()
		publishers.Store(handle.Buffers()[0].ID(), r)
	}
	return err
}

// Publish is a whole update, which puts out any reader that is in its way.
func (c *Child) Publish(p Publication, _ *bool) (err error) {
	found, _ := publishers.Load(p.ID)
	r := found.(*publisher)
	r.mu.Lock()
	defer r.mu.Unlock()
	evictAfter := 10 * time.Millisecond
	if p.Copies > 0 {
		evictAfter = patience
	}
	update := must(r.owner.StartUpdateTo(p.Version, evictAfter))
	defer update.End(false)
	if err := update.Ready.Wait(context.Background()); err != nil {
		return err
	}
	update.Begin()
	old := r.memory
	for _, g := range old {
		g.fill(poison)
	}
	switch {
	case p.Fails:
		return nil
	case !p.Moves:
		for at, g := range r.memory {
			g.store(p.shard(at, p.Rank, p.Version).Data)
		}
	case p.Copies == 0:
		tensors, _ := r.allocate(c.manager, &p)
		err = r.owner.SetTensors(tensors)
	default:
		_, originals := r.allocate(c.manager, &p)
		err = r.owner.SetOriginals(originals)
		freeAll(old)
	}
	return errors.Join(err, update.Commit(context.Background()))
}

// Found is what a replica's Find gives: a model, and its Blueprint's Run.
type Found struct {
	ID    uint64 // of the replica
	Model rdma.Model
	Run   uint64
}

// Hiring is a new replica.
type Hiring struct {
	Found
	StateSpec
	GPU bool
}

// follower is a replica in the process that has it.
type follower struct {
	Hiring
	replica *rdma.Replica
	newest  atomic.Pointer[Found]
	follows atomic.Uint64 // the Run of the model that it was last given

	mu       sync.Mutex
	memories []placed
	backings []rdma.Backing
}

var followers sync.Map // by Found.ID

func followerOf(id uint64) *follower {
	found, _ := followers.Load(id)
	return found.(*follower)
}

// place puts one of the state's memories somewhere new.
func (f *follower) place(at int) {
	f.memories[at] = placeUnwatched(blank(f.Sizes[at]), false, f.GPU)
	f.backings[at] = arrayIn(rdma.Array{}, f.memories[at]).Backing
}

func (f *follower) state() rdma.ReplicaState {
	s := rdma.ReplicaState{Partial: f.Partial}
	for _, a := range f.Arrays {
		s.Arrays = append(s.Arrays, rdma.Named[rdma.Array]{Key: a.Key, Value: rdma.Array{
			Data: f.memories[a.Memory].inner(), Backing: f.backings[a.Memory], DType: a.DType, Layout: a.Layout, Whole: a.Whole, Origin: a.Origin,
		}})
	}
	if f.Loads != nil {
		s.Loader = func(rdma.Model) ([]rdma.Load, error) { return f.Loads, nil }
	}
	return s
}

func (c *Child) NewReplica(h Hiring, complaint *string) (err error) {
	f := &follower{Hiring: h, memories: make([]placed, len(h.Sizes)), backings: make([]rdma.Backing, len(h.Sizes))}
	f.newest.Store(&h.Found)
	f.follows.Store(h.Run)
	for at := range h.Sizes {
		f.place(at)
	}
	options := rdma.ReplicaOptions{Private: h.Private}
	if h.Finds {
		options.Find = func(context.Context) (rdma.Model, error) {
			found := f.newest.Load()
			f.follows.Store(found.Run)
			return found.Model, nil
		}
	}
	if f.replica, err = must(c.manager.OpenModel(h.Model)).NewReplica(f.state(), options); err == nil {
		followers.Store(h.ID, f)
	}
	return complain(complaint, err)
}

// Announce changes what a replica's Find gives.
func (c *Child) Announce(found Found, _ *bool) error {
	followerOf(found.ID).newest.Store(&found)
	return nil
}

// Order is one operation of a replica.
type Order struct {
	ID      uint64
	Kind    string
	AtLeast int64
	Array   int // for a kind that changes one
	Timeout time.Duration
	Cancels bool // as a Step's
}

// Seen is how an Order ended, and what the replica is like afterwards.
type Seen struct {
	Outcome
	rdma.ReplicaStats        // that it has added
	Version           int64  // or -1
	Follows           uint64 // see follower
	Sums              []uint32
	Unread, Unwritten []string
}

func (c *Child) Operate(o Order, seen *Seen) error {
	f := followerOf(o.ID)
	f.mu.Lock()
	defer f.mu.Unlock()
	ctx, cancel := giveUpAfter(o.Timeout, o.Cancels)
	defer cancel()
	before := c.manager.Stats().Replicas
	value, err := c.operate(ctx, f, o)
	after := c.manager.Stats().Replicas
	*seen = Seen{Outcome: outcomeOf(err), Version: -1, Follows: f.follows.Load(), Unread: f.replica.Unread(), Unwritten: f.replica.Unwritten()}
	seen.Value, seen.FromOwners, seen.FromReplicas = value, after.FromOwners-before.FromOwners, after.FromReplicas-before.FromReplicas
	seen.SavedByDeltas = after.SavedByDeltas - before.SavedByDeltas
	if version, ok := f.replica.Version(); ok {
		seen.Version = version
	}
	for at, memory := range f.memories {
		g := memory.load()
		if seen.Sums = append(seen.Sums, crc32.ChecksumIEEE(g.inner())); !g.intact() {
			return errors.New("bytes outside an array have changed")
		}
		if o.Kind == "close" && err == nil {
			followers.Delete(o.ID)
			f.backings[at].Release()
			c.quarantine.add(memory)
		}
	}
	return c.quarantine.err()
}

func (c *Child) operate(ctx context.Context, f *follower, o Order) (version int64, err error) {
	r := f.replica
	switch o.Kind {
	case "pull":
		return r.Pull(ctx, o.AtLeast)
	case "fetch":
		return r.Fetch(ctx, o.AtLeast)
	case "apply":
		return r.Apply(ctx)
	case "close":
		return 0, r.Close(ctx)
	case "churn": // reads everything again and again, until it has got that version
		for version = -1; err == nil && version < o.AtLeast; {
			if err = r.SetState(f.state()); err == nil {
				version, err = r.Pull(ctx, 0)
			}
		}
	case "spoil", "change": // its user overwrites an array, in secret or not
		at := f.Arrays[o.Array].Memory
		if f.memories[at].store(blank(f.Sizes[at])); o.Kind == "change" {
			err = r.Changed([]int{o.Array}, nil)
		}
	case "move":
		at := f.Arrays[o.Array].Memory
		old, backing := f.memories[at], f.backings[at]
		f.place(at)
		err = r.Changed(nil, f.state().Arrays)
		withdrawal := must(r.StartWithdraw(rdma.NoTimeout))
		go func() {
			must(0, withdrawal.Wait(context.Background()))
			backing.Release()
			c.quarantine.add(old)
		}()
	}
	return version, err
}

func (c *Child) Statistics(_ bool, stats *rdma.Stats) error {
	*stats = c.manager.Stats()
	return nil
}
