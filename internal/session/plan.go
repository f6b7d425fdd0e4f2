package session

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/model"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/wire"
)

// ErrChanged is the failure of a fixed plan whose model has other keys, shapes or dtypes now.
// Nothing has been written by a plan for writes.
var ErrChanged = fault.Errorf(fault.Failed, "the model's keys, shapes or dtypes have changed since the plan was made")

// Plan reads a model into some local tensors, or writes it from them, any number of times.
// It plans again only when the model's table has changed.
type Plan struct {
	model   *Model
	request model.Request
	memory  []Memory // for each of the request's tensors
	// fixed, if not nil, is the model that the request was made for, and is good for no other.
	fixed *model.Merged

	turn    chan struct{} // held by a run
	mu      sync.Mutex
	batches *batches
}

// batches is a plan for one generation of the model.
type batches struct {
	*model.Plan
	merged    *model.Merged
	differing int // how many keys were known to differ between ranks
	// bound has the plan's copies from each combination of snapshots that was read lately, the
	// latest first. A model without snapshots has only one.
	bound []binding
}

// binding is a plan's copies, from or to certain buffers.
type binding struct {
	snapshots []wire.BufferID // by rank, or nil for the buffers of the tables themselves
	// waves run one after another. There are several only if destinations overlap.
	waves []Batch
}

// Result is what a run has found.
type Result struct {
	Version  int64
	View     *View // the documents of that version
	Warnings []string
}

// Plan checks a request against the latest documents. With fixed, a run fails with [ErrChanged]
// once the model has other keys, shapes or dtypes.
func (m *Model) Plan(request model.Request, memory []Memory, fixed bool) (*Plan, error) {
	p, view := &Plan{model: m, request: request, memory: memory, turn: make(chan struct{}, 1)}, m.Latest()
	if fixed {
		p.fixed = view.Merged
	}
	var err error
	p.batches, err = p.build(m.holder, view)
	return p, err
}

// Release ends the registrations that the plan keeps for its next run.
func (p *Plan) Release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.batches.release()
}

func (b *batches) release() {
	for i := range b.bound {
		b.bound[i].release()
	}
}

func (b *binding) release() {
	for _, wave := range b.waves {
		wave.Release()
	}
}

func (c *checks) known() map[string]bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.differing
}

func (p *Plan) build(holder Holder, view *View) (*batches, error) {
	if p.fixed != nil && p.fixed != view.Merged && !p.fixed.SameKinds(view.Merged) {
		return nil, ErrChanged
	}
	differing := view.checks.known()
	plan, err := view.Merged.Plan(&p.request, differing)
	if err != nil {
		return nil, err
	}
	first, err := p.bind(holder, plan.Moves, nil)
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(view.Ranks, func(r wire.Rank) bool { return r.Versions.HasSnapshots() }) {
		plan.Moves = nil
	}
	return &batches{Plan: plan, merged: view.Merged, differing: len(differing), bound: []binding{first}}, nil
}

// bufferName tells the buffers of all owners apart.
type bufferName struct {
	owner wire.Instance
	id    wire.BufferID
}

func nameOf(h *wire.Handle) bufferName { return bufferName{h.Owner.Instance, h.ID} }

// bind makes the batches of some moves, in which it replaces those buffers.
func (p *Plan) bind(holder Holder, moves []model.Move, replace map[bufferName]*wire.Handle) (binding, error) {
	b := binding{waves: []Batch{holder.NewBatch()}}
	var problems model.Problems
	anyAliased := false
	for _, move := range moves {
		if replace != nil {
			move.Copies = slices.Clone(move.Copies)
			for i := range move.Copies {
				c := &move.Copies[i]
				c.Buffer = cmp.Or(replace[nameOf(c.Buffer)], c.Buffer)
			}
		}
		if move.Aliased && anyAliased { // a batch can see races only in local memory
			b.waves = append(b.waves, holder.NewBatch())
		}
		anyAliased = anyAliased || move.Aliased
		add := func(to Batch) error { return to.Add(p.request.Kind, move.Copies, p.memory[move.Local]) }
		if add(b.waves[len(b.waves)-1]) == nil {
			continue
		}
		// If it only races with an earlier tensor, it goes after that.
		next := holder.NewBatch()
		if err := add(next); err != nil {
			problems.Add(p.request.Locals[move.Local].Key, "%v", err)
		} else {
			b.waves = append(b.waves, next)
		}
	}
	err := problems.Err(model.CannotTransfer)
	if err != nil {
		b.release()
	}
	return b, err
}

// from returns the copies from the snapshots that a reader is inside. The caller has the turn.
func (p *Plan) from(v *Visits, view *View, b *batches) (found binding, err error) {
	if !v.anySnapshots() {
		return b.bound[0], nil
	}
	ids, replace := make([]wire.BufferID, len(v.Snapshots)), map[bufferName]*wire.Handle{}
	for i := range v.Snapshots {
		buffer := v.Snapshots[i].Buffer
		if entries := view.Ranks[i].Table.Entries; buffer.Owner != nil && len(entries) > 0 {
			ids[i], replace[nameOf(&entries[0].Shards[0].Buffer)] = buffer.ID, &buffer
		}
	}
	if at := slices.IndexFunc(b.bound, func(one binding) bool { return slices.Equal(one.snapshots, ids) }); at >= 0 {
		found = b.bound[at]
	} else if found, err = p.bind(p.model.holder, b.Moves, replace); err != nil {
		return found, err
	}
	found.snapshots = ids
	p.mu.Lock()
	defer p.mu.Unlock()
	kept := []binding{found}
	for _, one := range b.bound {
		switch {
		case slices.Equal(one.snapshots, ids):
		case one.snapshots == nil || len(kept) == wire.MaxSnapshots:
			one.release()
		default:
			kept = append(kept, one)
		}
	}
	b.bound = kept
	return found, nil
}

func (b *binding) size() (bytes int64) {
	for _, wave := range b.waves {
		bytes += wave.Size()
	}
	return bytes
}

// Size returns how many bytes a run moves, unless the model has changed.
func (p *Plan) Size() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.batches.bound[0].size()
}

// run is all of the work of the transfer that ctx belongs to, and may be repeated.
func (b *binding) run(ctx context.Context) error {
	transfer.From(ctx).Progress().Expect(b.size())
	for _, wave := range b.waves {
		if err := wave.Run(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Run is one read or update, after any earlier run has ended. The owners keep its places
// until the deadline, unless that is zero.
func (p *Plan) Run(ctx context.Context, deadline time.Time) (result Result, err error) {
	select {
	case p.turn <- struct{}{}:
		defer func() { <-p.turn }()
	case <-ctx.Done():
		return result, context.Cause(ctx)
	}
	if p.request.Kind == wire.Write {
		result.Version, err = retry(ctx, func() (int64, error) { return p.write(ctx, deadline, &result) })
	} else {
		result.Version, err = Read(ctx, p.model.gates(p.model.holder), deadline, func(v *Visits) error { return p.read(v.Context, v, &result) })
	}
	return result, err
}

func (p *Plan) read(ctx context.Context, v *Visits, result *Result) (err error) {
	if result.View, err = p.model.viewAt(ctx, v.gates, v.States); err != nil {
		return err
	}
	b, err := p.current(result.View)
	if err != nil {
		return err
	}
	warnings, err := result.View.checks.compare(ctx, v, b.Comparisons)
	if err != nil {
		return err
	}
	b.Comparisons, result.Warnings = nil, append(result.Warnings, warnings...)
	if b, err = p.current(result.View); err != nil {
		return err
	}
	bound, err := p.from(v, result.View, b)
	if err != nil {
		return err
	}
	return bound.run(ctx)
}

// current returns the batches for a view. The caller has the turn.
func (p *Plan) current(view *View) (*batches, error) {
	if b := p.batches; b.merged == view.Merged && b.differing == len(view.checks.known()) {
		return b, nil
	}
	b, err := p.build(p.model.holder, view)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.batches.release()
	p.batches = b
	return b, nil
}

// write is one attempt at an update. It goes by a disposable holder, so that the owners
// can put it out at its deadline and be sure that none of it lands later.
func (p *Plan) write(ctx context.Context, deadline time.Time, result *Result) (int64, error) {
	holder, closeAll := p.model.holder.Disposable()
	defer closeAll()
	b := new(batches)
	defer func() { b.release() }()
	prepare := func(v *Visits) (err error) {
		if result.View, err = p.model.viewAt(ctx, v.gates, v.States); err != nil {
			return err
		}
		built, err := p.build(holder, result.View)
		if err == nil {
			b = built
		}
		return err
	}
	return writeOnce(ctx, p.model.gates(holder), deadline, true, prepare, func(ctx context.Context) error { return b.bound[0].run(ctx) })
}

// compare makes the comparisons that have not been made in this generation, and returns warnings.
func (c *checks) compare(ctx context.Context, v *Visits, all []model.Comparison) ([]string, error) {
	c.mu.Lock()
	todo := slices.DeleteFunc(slices.Clone(all), func(one model.Comparison) bool { return c.compared[[2]string{one.Key, one.TiedTo}] })
	c.mu.Unlock()
	if len(todo) == 0 {
		return nil, nil
	}
	entries := make([][]int64, len(v.all))
	for _, one := range todo {
		for _, source := range one.Sources {
			entries[source.Rank] = append(entries[source.Rank], int64(source.Entry))
		}
	}
	var mu sync.Mutex
	hashes := map[model.Source]uint64{}
	err := v.each(ctx, func(ctx context.Context, rank int) error {
		visit, ok := v.all[rank].(*modelVisit)
		if !ok || v.States[rank].Table == 0 { // such an owner cannot hash
			return nil
		}
		got, err := visit.hashes(ctx, entries[rank])
		mu.Lock()
		defer mu.Unlock()
		for i, hash := range got {
			hashes[model.Source{Rank: rank, Entry: int(entries[rank][i])}] = hash
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	differing, warnings := model.Judge(todo, hashes)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, one := range todo {
		c.compared[[2]string{one.Key, one.TiedTo}] = true
	}
	maps.Copy(differing, c.differing)
	c.differing = differing
	return warnings, nil
}
