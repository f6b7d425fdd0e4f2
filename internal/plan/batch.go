package plan

import (
	"slices"

	"monarch_rdma/internal/route"
	"monarch_rdma/internal/stage"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Batch is bound blocks, sorted so that starting it costs a step for each owner and not for each
// block. It can be run any number of times. The zero value is empty, and the user supplies the lock.
type Batch struct {
	first  group   // apart from the others, so that the usual batch needs no list
	others []group // each has at least one operation
	places map[groupKey]int
	staged []stagedTensor
	size   uint64
}

// group is operations that can share a route and a frame.
type group struct {
	groupKey
	ops  []transport.Op // only ever appended to
	size uint64
}

type groupKey struct {
	owner  *Owner
	routes *route.Table // the owner's, between the places that the operations lie in
	offers wire.Routes
	kind   wire.Kind
}

// stagedTensor is one whose runs are too short to go one by one. Package stage packs it.
type stagedTensor struct {
	owner *Owner
	gpus  transport.GPUs
	job   stage.Job
}

// Add adds a block, whose source is that owner's.
func (b *Batch) Add(owner *Owner, block *Bound) {
	b.size += block.size()
	if block.strides != nil && block.ranges == nil {
		job := stage.Job{Kind: block.kind, Plan: *block.strides, Op: block.op, Offers: block.offers, GPU: block.gpu}
		b.staged = append(b.staged, stagedTensor{owner, block.gpus(), job})
		return
	}
	switch key := owner.keyOf(block); {
	case block.strides == nil:
		b.group(key).add(&block.op)
	case len(block.ranges) < ownGroup:
		b.group(key).addAll(block.ranges)
	default:
		b.others = append(b.others, group{groupKey: key})
		b.others[len(b.others)-1].addAll(block.ranges)
	}
}

// ownGroup is how many ranges are work enough for a group of their own. To copy those into another would only make garbage.
const ownGroup = 256

func (b *Batch) group(key groupKey) *group {
	if b.first.routes == nil {
		b.first.groupKey = key
	}
	if b.first.groupKey == key {
		return &b.first
	}
	if last := len(b.others) - 1; last >= 0 && b.others[last].groupKey == key {
		return &b.others[last]
	}
	place, ok := b.places[key]
	if !ok {
		if b.places == nil {
			b.places = map[groupKey]int{}
		}
		place = len(b.others)
		b.others, b.places[key] = append(b.others, group{groupKey: key}), place
	}
	return &b.others[place]
}

func (g *group) add(op *transport.Op) {
	if len(g.ops) == cap(g.ops) { // append grows a long slice by a quarter, which would copy five times as much
		g.ops = append(make([]transport.Op, 0, 2*len(g.ops)+1), g.ops...)
	}
	g.ops = append(g.ops, *op)
	g.size += op.Remote.Size
}

// addAll may keep the slice.
func (g *group) addAll(ops []transport.Op) {
	if len(g.ops) > 0 {
		for i := range ops {
			g.add(&ops[i])
		}
		return
	}
	g.ops = slices.Clip(ops) // so that a later add leaves the slice alone
	for i := range ops {
		g.size += ops[i].Remote.Size
	}
}

// Size returns how many bytes it moves.
func (b *Batch) Size() int64 { return int64(b.size) }

// Snapshot returns a batch that later additions to this one do not change. It can only be run.
func (b *Batch) Snapshot() Batch {
	return Batch{first: b.first, others: slices.Clone(b.others), staged: b.staged, size: b.size}
}

// OnlyWritesTo reports whether the batch is one job of writes to that owner.
func (b *Batch) OnlyWritesTo(owner *Owner) bool {
	return b.first.owner == owner && b.first.kind == wire.Write && len(b.others) == 0 && len(b.staged) == 0
}

// Try is [Owner.Try] for a batch of one contiguous block. It reports false for any other.
func (b *Batch) Try() bool {
	g := &b.first
	if len(g.ops) != 1 || len(b.others) > 0 || len(b.staged) > 0 {
		return false
	}
	return g.try(&g.ops[0], false)
}
