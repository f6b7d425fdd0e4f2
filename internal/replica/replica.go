// Package replica is a reader of a model that stays. It plans once, knows which version it
// holds, takes only what has changed, and shares its bytes with other replicas.
//
// A loader's loads are checked and become moves. Each is cut at the owner's shards into
// pieces, and those into blocks. A fill brings one version's blocks into a store.
package replica

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// A Host is what replicas need of the process that they run in.
type Host interface {
	NewBatch() session.Batch
	// Blocks returns the stream to a process's block service.
	Blocks(*wire.Owner) *link.Client
	// Route returns the one that a buffer is read by: [wire.Memory], [wire.Verbs] or [wire.TCP].
	Route(context.Context, *wire.Handle) (wire.Routes, error)
	// Allowed returns the routes that this process may use.
	Allowed() wire.Routes
	Choice() shard.Choice
	// Server returns this process's block service, and listens if it must.
	Server() (*Server, error)
	// Expose opens memory to reads. gpu is nil for the host's.
	Expose(data []byte, gpu *cuda.Device) (wire.Handle, error)
	// NewShared returns memory that readers on this host can map.
	NewShared(size int64) (_ []byte, free func(), _ error)
	// CountInline records payload that has come in a reply, for the transfer that ctx belongs to.
	CountInline(ctx context.Context, bytes int64)
	// CountWith has that transfer show those bytes as its progress.
	CountWith(ctx context.Context, bytes func() (done, total int64))
	Stats() *Stats
	Log(level slog.Level, format string, args ...any)
}

// Replica is safe for concurrent use. Its pulls, fetches and changes take turns.
type Replica struct {
	host   Host
	share  bool
	member uint64 // its name among the replicas of a model
	closed context.Context
	close  context.CancelFunc

	presence presence

	turn    chan struct{} // held by whoever uses the fields from here to mu
	tensors []Tensor
	loader  Loader
	loads   []Load
	strict  bool
	state   store
	spare   spare
	// fetched is the store that holds what the last fetch has found, until that is applied.
	fetched  *store
	backings []*transport.Backing // made here, for tensors that came without one
	timing   timing
	sharing  sharing

	mu    sync.Mutex // is held too, to change these
	model *session.Model
	plan  *plan
}

var errClosed = fault.Errorf(fault.Invalid, "the replica is closed")

// New returns a replica with no state. It connects nothing.
func New(host Host, model *session.Model, share bool) *Replica {
	r := &Replica{host: host, share: share, member: rand.Uint64() | 1, turn: make(chan struct{}, 1), model: model, plan: new(plan)}
	r.closed, r.close = context.WithCancel(context.Background())
	r.state, r.spare.store = store{where: inState}, store{where: inSpare}
	return r
}

// takeTurn has to be followed by endTurn, unless it fails.
func (r *Replica) takeTurn(ctx context.Context) error {
	select {
	case r.turn <- struct{}{}:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if r.closed.Err() != nil {
		r.endTurn()
		return errClosed
	}
	return nil
}

func (r *Replica) endTurn() { <-r.turn }

// Model returns the one that is followed.
func (r *Replica) Model() *session.Model {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.model
}

// Follow takes later versions from that model. If it has other owners, their versions are
// other versions, whatever their numbers.
func (r *Replica) Follow(ctx context.Context, model *session.Model) error {
	if err := r.takeTurn(ctx); err != nil {
		return err
	}
	defer r.endTurn()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.EqualFunc(r.model.Latest().Ranks, model.Latest().Ranks, func(a, b wire.Rank) bool {
		return a.Versions.Owner.Instance == b.Versions.Owner.Instance && a.Versions.ID == b.Versions.ID
	}) {
		r.state.held.stamps, r.spare.held.stamps, r.timing, r.sharing.announced = nil, nil, timing{}, false
	}
	r.model = model
	return nil
}

// SetState plans for a new state, which holds no version. After an error the replica is as it was.
func (r *Replica) SetState(tensors []Tensor, loader Loader, strict bool) error {
	if err := r.takeTurn(context.Background()); err != nil {
		return err
	}
	defer r.endTurn()
	view := r.model.Latest()
	loads, err := loader(view)
	if err != nil {
		return err
	}
	p, err := newPlan(view, tensors, loads, strict, r.host.Choice())
	if err != nil {
		return err
	}
	r.loader, r.loads, r.strict = loader, loads, strict
	r.setTensors(tensors)
	r.state.stale = make([]bool, len(tensors))
	r.setHeld(&r.state, held{})
	r.setPlan(p)
	return nil
}

// Changed says that some tensors no longer hold what was put there. If tensors is not nil, it is
// the same state as it lies now, and those that have moved count as changed too.
func (r *Replica) Changed(changed []int, tensors []Tensor) error {
	if err := r.takeTurn(context.Background()); err != nil {
		return err
	}
	defer r.endTurn()
	defer func() {
		r.state.spreadStale()
		r.mu.Lock()
		defer r.mu.Unlock()
		r.state.held.partly = slices.Contains(r.state.stale, true)
	}()
	for _, at := range changed {
		if at < 0 || at >= len(r.tensors) {
			return fault.Errorf(fault.Invalid, "there is no tensor %d in a state of %d", at, len(r.tensors))
		}
		r.state.stale[at] = true
	}
	if tensors == nil {
		return nil
	}
	if !slices.EqualFunc(r.tensors, tensors, sameKind) {
		return fault.Errorf(fault.Invalid, "the state has other keys, shapes, strides or dtypes than it was planned for")
	}
	p, err := newPlan(r.plan.view, tensors, r.loads, r.strict, r.host.Choice())
	if err != nil {
		return err
	}
	for at := range tensors {
		r.state.stale[at] = r.state.stale[at] || transport.AddressOf(tensors[at].Bytes) != transport.AddressOf(r.tensors[at].Bytes)
	}
	r.state.spreadStale() // to those that were tied to them
	r.setTensors(tensors)
	r.setPlan(p)
	return nil
}

func sameKind(a, b Tensor) bool {
	x, y := &a.Layout, &b.Layout
	return a.Key == b.Key && a.DType == b.DType && x.Offset == y.Offset && x.ItemSize == y.ItemSize && slices.Equal(x.Shape, y.Shape) &&
		slices.Equal(x.Strides, y.Strides) && slices.Equal(a.Whole, b.Whole) && slices.Equal(a.Origin, b.Origin)
}

func (r *Replica) setTensors(tensors []Tensor) {
	r.withdraw(&r.state)
	for _, backing := range r.backings {
		backing.Release()
	}
	r.tensors, r.backings, r.state.memories = tensors, nil, make([]session.Memory, len(tensors))
	for at := range tensors {
		memory := tensors[at].Memory
		if memory.Backing == nil { // so that a device registers it once
			memory.Backing = transport.NewBacking(memory.Bytes)
			r.backings = append(r.backings, memory.Backing)
		}
		r.state.memories[at] = memory
	}
}

func (r *Replica) setPlan(p *plan) {
	if p.spareID != r.plan.spareID {
		r.freeSpare()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.plan = p
}

// planFor brings the plan to a generation of the model.
func (r *Replica) planFor(view *session.View) (err error) {
	if view.Merged == r.plan.view.Merged {
		return nil
	}
	loads, same := r.loads, r.plan.view.Merged.SameKinds(view.Merged)
	if !same {
		if loads, err = r.loader(view); err != nil {
			return err
		}
	}
	p, err := newPlan(view, r.tensors, loads, r.strict, r.host.Choice())
	if err != nil {
		return err
	}
	r.loads = loads
	r.setPlan(p)
	return nil
}

func (r *Replica) setHeld(s *store, h held) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s.held = h
}

// Version returns the one that all of the state holds, if there is one.
func (r *Replica) Version() (version int64, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.state.held.valid || r.state.held.partly {
		return 0, false
	}
	return r.state.held.number, true
}

// HasReached reports whether the owners are known to have got to a version.
func (r *Replica) HasReached(version int64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	reached := func(h *held) bool { return h.stamps != nil && h.number >= version }
	return version <= 0 || reached(&r.state.held) || reached(&r.spare.held)
}

// Gaps returns the owner's keys that are not used, and ours that are not wholly filled.
func (r *Replica) Gaps() (unread, unwritten []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.plan.unread), slices.Clone(r.plan.unwritten)
}

// OnClose has f called with the error of whatever a close ends, unless forget comes first.
func (r *Replica) OnClose(f func(error)) (forget func() bool) {
	return context.AfterFunc(r.closed, func() { f(errClosed) })
}

// Close ends any pull or fetch, and stops serving. It returns once no memory is in use, or ctx has ended.
func (r *Replica) Close(ctx context.Context) error {
	r.close()
	select {
	case r.turn <- struct{}{}:
		defer r.endTurn()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	r.setTensors(nil)
	r.freeSpare()
	r.stopSharing()
	return r.AwaitReleases(ctx)
}
