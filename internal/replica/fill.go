package replica

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"monarch_rdma/internal/chain"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/wire"
)

// Stats counts the bytes of all of a process's replicas.
type Stats struct {
	FromOwners, FromReplicas atomic.Int64
	// Saved is what patches have stood for, less their own size.
	Saved atomic.Int64
}

// A rank is one owner, as a fill reads it.
type rank struct {
	owner *wire.Owner
	// snapshot is the copy that is read in place of the table's buffers, or nil.
	snapshot *wire.Handle
	base     wire.Range // the copy that patches start from; its ID is zero if there is none
	byTCP    bool       // so blocks may come in its replies, and it casts to a narrower dtype first
}

// A fill brings one version into a store, while the replica is inside the owners' gates.
type fill struct {
	*Replica
	plan         *plan
	ranks        []rank
	stamps       []wire.Stamp
	target, base *store // base is nil unless patches are wanted
	offer        *offer // nil unless it shares
	baseStamps   []wire.Stamp
	inline       bool // blocks may come in replies
	whole        bool // every block is needed
	began        time.Time

	mu      sync.Mutex
	done    []bool // by block
	pace    chain.Pace
	members int  // of its round
	starved bool // the last source that answered had to wait
	patchy  bool // most of the last batch came as patches
	// In bytes:
	arrived, total, saved int64
	fromOwners            int64
	fromReplicas          map[string]int64
}

// routes returns the route to each rank. It connects them all at once, before any gate is entered.
func (r *Replica) routes(ctx context.Context) ([]wire.Routes, error) {
	ranks := r.model.Latest().Ranks
	routes := make([]wire.Routes, len(ranks))
	group, ctx := errgroup.WithContext(ctx)
	for i := range ranks {
		group.Go(func() (err error) {
			defer panics.Catch(&err)
			routes[i], err = r.host.Route(ctx, &ranks[i].Versions)
			return err
		})
	}
	return routes, group.Wait()
}

func (r *Replica) newFill(reading *session.Reading, routes []wire.Routes, target *store) (*fill, error) {
	f := &fill{Replica: r, plan: r.plan, stamps: reading.Stamps(), target: target, began: time.Now(), fromReplicas: map[string]int64{}}
	if target.where == inSpare {
		if err := r.makeSpare(); err != nil {
			return nil, err
		}
	}
	needed := target.needs(f.plan, f.stamps)
	f.done, f.whole = make([]bool, len(f.plan.blocks)), !target.held.is(f.stamps)
	for i := range f.done {
		if b := &f.plan.blocks[i]; needed(b.move) {
			f.total += b.size()
		} else {
			f.done[i] = true
		}
	}
	f.ranks = make([]rank, len(routes))
	for i, route := range routes {
		versions := &reading.View.Ranks[i].Versions
		f.ranks[i] = rank{owner: versions.Owner, byTCP: route == wire.TCP && versions.HasModelService()}
		if versions.HasSnapshots() {
			f.ranks[i].snapshot = &reading.Snapshots[i].Buffer
		}
	}
	f.inline = slices.Contains(routes, wire.TCP)
	if f.whole && f.total > 0 {
		r.stopOfferingFrom(target)
		// Blocks that overlap do not stay as they have landed. On one host, a plain read is quicker than either.
		if len(f.plan.waves) == 1 && slices.ContainsFunc(routes, func(route wire.Routes) bool { return route != wire.Memory }) {
			f.chooseBase(reading, routes)
			f.join(reading.View)
		}
	}
	if !target.holds(f.stamps) {
		if r.fetched == target && target.where == inSpare {
			r.fetched = nil
		}
		r.setHeld(target, held{})
	}
	return f, nil
}

// chooseBase looks for a store whose version the owners still have.
func (f *fill) chooseBase(reading *session.Reading, routes []wire.Routes) {
	if !f.timing.wantsPatches(f.total) {
		return
	}
	for _, s := range []*store{f.target, &f.state, &f.spare.store} {
		if !s.held.valid || !s.usable() {
			continue
		}
		for i := range s.held.stamps {
			snapshot := &reading.Snapshots[i]
			at := slices.IndexFunc(snapshot.Older, func(o wire.OlderSnapshot) bool { return o.Stamp == s.held.stamps[i] })
			if at >= 0 && routes[i] != wire.Memory && snapshot.Buffer.Offers&f.host.Allowed()&wire.TCP != 0 { // as patches travel
				f.base, f.ranks[i].base = s, snapshot.Older[at].Buffer
			}
		}
		if f.base != nil {
			f.baseStamps = s.held.stamps
			return
		}
	}
}

func (f *fill) run(ctx context.Context) error {
	if f.offer != nil {
		return f.runShared(ctx)
	}
	for _, w := range f.plan.waves {
		if err := f.takeAll(ctx, w, nil); err != nil {
			return err
		}
	}
	return nil
}

// What a fill has on its way. The bytes are for one that only reads; the pace sets those of any other.
const (
	plainBatch, plainWindow = 16 << 20, 64 << 20
	maxBatchBlocks          = 1024
	maxBatches              = 64
	maxScratches            = 8
)

func (f *fill) limits(paced bool) (batch, window int64) {
	if !paced {
		return plainBatch, plainWindow
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	members := max(f.members, 1)
	if f.offer.hasTakers() { // which may come before the owner's word of them
		members = max(members, 2)
	}
	return f.pace.Limits(time.Since(f.began), f.total, f.plan.blockSize, members, f.patchy)
}

// takeAll brings those of a wave's blocks that are not here yet, in order and in batches. Each
// comes from the first of the peers that has it, or else from its owner.
func (f *fill) takeAll(ctx context.Context, w wave, peers []*peer) error {
	group, ctx := errgroup.WithContext(ctx)
	paced := f.offer != nil || f.base != nil || f.inline && f.plan.narrowed
	ended := make(chan *batch, maxBatches)
	var batches, scratches int
	var bytes int64
	for next := w.first; ctx.Err() == nil; {
		size, window := f.limits(paced)
		b := f.nextBatch(&next, w.end, size, peers)
		if b == nil {
			break
		}
		for batches >= 2 && (bytes+b.size > window || batches == maxBatches || scratches == maxScratches) {
			e := <-ended
			batches, bytes, scratches = batches-1, bytes-e.size, scratches-e.scratches()
			_, window = f.limits(paced)
		}
		batches, bytes, scratches = batches+1, bytes+b.size, scratches+b.scratches()
		group.Go(func() (err error) {
			defer func() { ended <- b }()
			defer panics.Catch(&err)
			return f.take(ctx, b)
		})
	}
	stopped := context.Cause(ctx) // before Wait, which ends ctx in any case
	if err := group.Wait(); err != nil {
		return err
	}
	return stopped
}

// nextBatch returns nil if no block is left.
func (f *fill) nextBatch(next *int, end int, size int64, peers []*peer) *batch {
	f.mu.Lock()
	defer f.mu.Unlock()
	b := &batch{items: make([]item, 0, size/f.plan.blockSize+1)}
	for ; *next < end && len(b.items) < maxBatchBlocks; *next++ {
		if f.done[*next] {
			continue
		}
		it := item{block: &f.plan.blocks[*next], index: *next}
		it.patch = f.ranks[it.rank].base.ID != 0 && it.casts.reversible()
		if at := slices.IndexFunc(peers, func(p *peer) bool { return p.has(it.index) }); at >= 0 {
			it.peer = peers[at]
		}
		room := int64(0)
		if !f.readsInPlace(&it) {
			room = it.elements * it.fromSize
		}
		if len(b.items) > 0 && (b.size+it.size() > size || b.scratchSize+room > wire.MaxBlockBytes) {
			break
		}
		it.scratchAt, it.hasScratch = b.scratchSize, room > 0
		b.items, b.size, b.scratchSize = append(b.items, it), b.size+it.size(), b.scratchSize+(room+7)&^7
	}
	if len(b.items) == 0 {
		return nil
	}
	return b
}

// landed records some blocks of one source that are in the store now.
func (f *fill) landed(items []*item) {
	if f.offer != nil {
		f.offer.add(items)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	var size, saved int64
	for _, it := range items {
		if f.done[it.index], size = true, size+it.size(); it.answer.Form == wire.Patch {
			saved += it.size() - int64(len(it.answer.Data))
		}
	}
	f.arrived, f.saved, f.patchy = f.arrived+size, f.saved+saved, saved > size/4*3
	f.pace.Arrived(time.Since(f.began), size)
	f.host.Stats().Saved.Add(saved)
}

// progress counts whole blocks, however few bytes their patches have taken.
func (f *fill) progress() (done, total int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.arrived, f.total
}

// count records payload that has come from a peer, or if that is nil from an owner.
func (f *fill) count(from *peer, bytes int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if from == nil {
		f.fromOwners += bytes
		f.host.Stats().FromOwners.Add(bytes)
	} else {
		f.fromReplicas[from.name] += bytes
		f.host.Stats().FromReplicas.Add(bytes)
	}
}

// record notes and logs a fill that has succeeded.
func (f *fill) record(version int64) {
	if f.total == 0 {
		return
	}
	took := time.Since(f.began)
	if f.whole {
		f.timing.note(took, f.saved > f.total/2)
	}
	parts := []string{fmt.Sprintf("%d bytes from its owner", f.fromOwners)}
	for _, name := range slices.Sorted(maps.Keys(f.fromReplicas)) {
		parts = append(parts, fmt.Sprintf("%d from the replica in %s", f.fromReplicas[name], name))
	}
	f.host.Log(slog.LevelInfo, "a replica of the model on %s has version %d after %v: %s; deltas saved %d",
		f.ranks[0].owner, version, took.Round(time.Microsecond), strings.Join(parts, ", "), f.saved)
}
