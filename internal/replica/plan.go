package replica

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/zeebo/xxh3"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/model"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/wire"
)

// plan is how one generation of a model fills a state that lies at given addresses. It is immutable.
type plan struct {
	view *session.View // of which only the tables count
	// waves go one after another. There are several only if moves overlap.
	waves             []wave
	blocks            []block
	blockSize         int64
	narrowed          bool // some block travels in a narrower dtype than the owner has
	unread, unwritten []string
	comparisons       []model.Comparison

	spareSize int64
	spareID   uint64 // equal for plans that lay out the spare memory alike

	// These are for a model that has snapshots.
	layout uint64 // equal for plans that have the same blocks
	byID   map[wire.BlockID]int
}

type wave struct {
	moves      []*move
	first, end int // of its blocks
}

// ScatteredError names the owner's keys whose loads would be cut into too many pieces.
type ScatteredError struct{ Keys []string }

func (e *ScatteredError) Error() string {
	return fmt.Sprintf("%s: %v", wire.Printable(e.Keys[0]), shard.ErrScattered)
}

func (e *ScatteredError) Unwrap() error { return shard.ErrScattered }

// newPlan lists every problem by key. choice is among ranks that hold the same shard.
func newPlan(view *session.View, state []Tensor, loads []Load, strict bool, choice shard.Choice) (*plan, error) {
	moves, err := checkLoads(view.Merged, state, loads)
	if err != nil {
		return nil, err
	}
	p := &plan{view: view}
	if err := p.findGaps(state, moves, strict); err != nil {
		return nil, err
	}
	moves = p.dropOverwritten(state, moves)
	p.layOutSpare(moves)
	p.addWaves(state, moves)
	return p, p.cut(state, choice)
}

func checkLoads(merged *model.Merged, state []Tensor, loads []Load) ([]*move, error) {
	var problems model.Problems
	for i := range state {
		if err := cmp.Or(state[i].Check(), checkLayout(&state[i].Layout, len(state[i].Bytes))); err != nil {
			problems.Add(state[i].Key, "%v", err)
		}
	}
	if err := problems.Err(model.CannotTransfer); err != nil {
		return nil, err
	}
	all, moves := make([]move, len(loads)), make([]*move, len(loads))
	for i, load := range loads {
		if load.Target < 0 || load.Target >= len(state) {
			return nil, fault.Errorf(fault.Invalid, "a load is for tensor %d of a state that has %d", load.Target, len(state))
		}
		var err error
		if all[i], err = newMove(load, &state[load.Target], merged); err != nil {
			problems.Add(state[load.Target].Key, "%v", err)
		}
		moves[i] = &all[i]
	}
	return moves, problems.Err(model.Mismatch)
}

// findGaps notes what the moves leave out, on either side.
func (p *plan) findGaps(state []Tensor, moves []*move, strict bool) error {
	read, touched := make(map[string]bool, len(moves)), make([]bool, len(state))
	targets, writes := make([]stride.Footprint, len(state)), make([]stride.Footprint, len(moves))
	for i, m := range moves {
		if writes[i], touched[m.Target] = m.footprint(state), true; m.tensor != nil {
			read[m.Key] = true
		}
	}
	for i := range state {
		l := &state[i].Layout
		targets[i] = footprintOf(state[i].Bytes, l.Shape, l.ItemSize, stride.View{Offset: l.Offset, Strides: l.Strides})
	}
	for _, key := range p.view.Merged.Keys {
		if !read[key] {
			p.unread = append(p.unread, key)
		}
	}
	var problems model.Problems
	for _, at := range stride.Uncovered(targets, writes) {
		if p.unwritten = append(p.unwritten, state[at].Key); touched[at] {
			problems.Add(state[at].Key, "only part of it would be written")
		} else {
			problems.Add(state[at].Key, "nothing in the owner fills it")
		}
	}
	if !strict {
		return nil
	}
	heading := "the replica would be left with stale tensors, which only strict=False allows"
	if len(p.unread) > 0 {
		heading += fmt.Sprintf(" (unread keys in the owner: %d, such as %s)", len(p.unread), wire.Printable(p.unread[0]))
	}
	return problems.Err(heading)
}

// dropOverwritten returns the moves that bring bytes, less those whose very elements a later one writes, as with tied tensors.
func (p *plan) dropOverwritten(state []Tensor, moves []*move) (kept []*move) {
	last := make(map[string]*move, len(moves))
	var name []byte
	var keys []string
	var tied [][2]string
	for _, m := range slices.Backward(moves) {
		if m.tensor == nil || slices.Contains(m.shape, 0) {
			continue
		}
		f := m.footprint(state)
		name = appendNumbers(appendNumbers(appendNumbers(name[:0], f.Start, f.End, m.itemSize), m.shape...), m.views[inState].Strides...)
		switch later := last[string(name)]; {
		case later == nil:
			last[string(name)], kept, keys = m, append(kept, m), append(keys, m.Key)
		case m.Part == nil && later.Part == nil && m.tensor.DType == later.tensor.DType:
			tied = append(tied, [2]string{m.Key, later.Key})
		}
	}
	slices.Reverse(kept)
	slices.Sort(keys)
	p.comparisons = p.view.Merged.Comparisons(slices.Compact(keys), tied)
	return kept
}

func appendNumbers(b []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		b = wire.AppendValue(b, n)
	}
	return b
}

// layOutSpare gives each move dense memory in the order that it has in the state, so that applying is a plain copy.
func (p *plan) layOutSpare(moves []*move) {
	const alignment = 64
	id := xxh3.New()
	var name []byte
	for _, m := range moves {
		view, size := stride.View{Offset: p.spareSize, Strides: make([]int64, len(m.shape))}, m.itemSize
		for _, d := range slices.Backward(slowestFirst(m.views[inState].Strides)) {
			view.Strides[d], size = size, size*m.shape[d]
		}
		m.views[inSpare] = view
		p.spareSize += (size + alignment - 1) / alignment * alignment
		name = appendNumbers(append(name[:0], m.Key...), int64(m.Target), m.from.Offset, int64(m.casts.via), int64(m.casts.to))
		_, _ = id.Write(appendNumbers(appendNumbers(appendNumbers(name, m.shape...), m.from.Strides...), view.Strides...))
	}
	p.spareID = id.Sum64()
}

// slowestFirst orders dimensions by their strides.
func slowestFirst(strides []int64) []int {
	order := make([]int, len(strides))
	for d := range order {
		order[d] = d
	}
	length := func(d int) uint64 { return uint64(max(strides[d], -strides[d]) - 1) } // what a source repeats comes first
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(length(b), length(a)) })
	return order
}

// addWaves halves the moves until no two in a wave overlap.
func (p *plan) addWaves(state []Tensor, moves []*move) {
	writes := make([]stride.Footprint, len(moves))
	for i, m := range moves {
		writes[i] = m.footprint(state)
	}
	if len(moves) < 2 || !stride.Overlapping(writes) {
		p.waves = append(p.waves, wave{moves: moves})
		return
	}
	p.addWaves(state, moves[:len(moves)/2])
	p.addWaves(state, moves[len(moves)/2:])
}

// cut makes the blocks. Within a wave they are in the owner's order, which all replicas share.
func (p *plan) cut(state []Tensor, choice shard.Choice) error {
	c := newCutter(p.view)
	order := make(map[*model.Tensor]int, len(p.view.Merged.Keys))
	for at, key := range p.view.Merged.Keys {
		order[p.view.Merged.Tensor(key)] = at
	}
	var problems model.Problems
	var scattered []string
	for i := range p.waves {
		w := &p.waves[i]
		w.first = len(c.blocks)
		for _, m := range slices.SortedStableFunc(slices.Values(w.moves), func(a, b *move) int {
			return cmp.Or(cmp.Compare(order[a.tensor], order[b.tensor]), cmp.Compare(a.from.Offset, b.from.Offset))
		}) {
			if err := c.add(m, choice); errors.Is(err, shard.ErrScattered) {
				scattered = append(scattered, m.Key)
			} else if err != nil {
				problems.Add(state[m.Target].Key, "%v", err)
			}
		}
		w.end = len(c.blocks)
	}
	p.narrowed = slices.ContainsFunc(c.blocks, func(b block) bool { return b.viaSize < b.fromSize })
	if p.blocks, p.blockSize = c.blocks, c.blockSize; c.named {
		p.nameLayout()
	}
	if err := problems.Err(model.CannotTransfer); err != nil || scattered == nil {
		return err
	}
	return &ScatteredError{slices.Compact(scattered)}
}

func (p *plan) nameLayout() {
	p.byID = make(map[wire.BlockID]int, len(p.blocks))
	layout := xxh3.New()
	for i := range slices.Backward(p.blocks) {
		p.byID[p.blocks[i].id] = i
		_, _ = layout.Write(p.blocks[i].id[:])
	}
	p.layout = layout.Sum64()
}
