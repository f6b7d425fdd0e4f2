package rdma

import (
	"slices"

	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/stage"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Layout says where a tensor's elements lie within some memory, in bytes.
type Layout struct {
	Offset   int64 // of the element whose indexes are all zero
	ItemSize int64
	Shape    []int64
	Strides  []int64 // any of which may be negative, or in a source zero

	// Index, if not nil, picks and orders the steps along dimension Dim.
	Dim   int
	Index []int64
}

// ReadTensor adds a read from a layout within the buffer to one within dst,
// which has to have the same shape. It claims only the bytes that it writes.
func (a *Action) ReadTensor(dst []byte, to Layout, src Buffer, from Layout, options ...Option) error {
	return a.addCopies(wire.Read, []shard.Copy{{Buffer: &src.handle, Local: shard.Layout(to), Remote: shard.Layout(from)}}, dst, options)
}

// WriteTensor is the reverse of [Action.ReadTensor].
func (a *Action) WriteTensor(dst Buffer, to Layout, src []byte, from Layout, options ...Option) error {
	return a.addCopies(wire.Write, []shard.Copy{{Buffer: &dst.handle, Local: shard.Layout(from), Remote: shard.Layout(to)}}, src, options)
}

// maxElements keeps every product of a shape from overflowing.
const maxElements = 1 << 48

// check returns the shape that the layout's index leaves.
func (l *Layout) check(side string, size int, written bool) (shape []int64, err error) {
	elements := float64(l.ItemSize)
	for _, n := range l.Shape {
		elements *= float64(max(n, 1))
	}
	if len(l.Shape) != len(l.Strides) || len(l.Shape) > stride.MaxDims || l.ItemSize <= 0 || elements > maxElements ||
		slices.ContainsFunc(l.Shape, func(n int64) bool { return n < 0 }) {
		return nil, invalid("the %s layout is malformed: shape %v, strides %v, items of %d bytes", side, l.Shape, l.Strides, l.ItemSize)
	}
	if !slices.Contains(l.Shape, 0) {
		view := stride.View{Offset: l.Offset, Strides: l.Strides}
		if low, high, ok := view.Bounds(l.Shape, l.ItemSize); !ok || low < 0 || high > int64(size) {
			return nil, invalid("the %s layout reaches outside its %d bytes", side, size)
		}
		if written && !stride.NewFootprint(l.Shape, l.ItemSize, view).Distinct() {
			return nil, invalid("data race: elements of the destination share memory, as an expanded tensor's do (shape %v, strides %v)", l.Shape, l.Strides)
		}
	}
	if l.Index == nil {
		return l.Shape, nil
	}
	if l.Dim < 0 || l.Dim >= len(l.Shape) {
		return nil, invalid("dim %d is out of range for a tensor of %d dimensions", l.Dim, len(l.Shape))
	}
	for _, index := range l.Index {
		if index < 0 || index >= l.Shape[l.Dim] {
			return nil, invalid("the %s index %d is out of range for a dimension of size %d", side, index, l.Shape[l.Dim])
		}
	}
	if written {
		if index, ok := repeated(l.Index, l.Shape[l.Dim]); ok {
			return nil, invalid("data race: the destination's index has %d twice", index)
		}
	}
	shape = slices.Clone(l.Shape)
	shape[l.Dim] = int64(len(l.Index))
	return shape, nil
}

// repeated finds an index that is there twice. All are below limit.
func repeated(indexes []int64, limit int64) (int64, bool) {
	if limit/64 > 16*int64(len(indexes)) { // too sparse for a bit each
		sorted := slices.Sorted(slices.Values(indexes))
		for i := 1; i < len(sorted); i++ {
			if sorted[i] == sorted[i-1] {
				return sorted[i], true
			}
		}
		return 0, false
	}
	seen := make([]uint64, limit/64+1)
	for _, index := range indexes {
		if seen[index/64]>>(index%64)&1 != 0 {
			return index, true
		}
		seen[index/64] |= 1 << (index % 64)
	}
	return 0, false
}

func toFront(values []int64, dim int) []int64 {
	return slices.Concat(values[dim:dim+1], values[:dim], values[dim+1:])
}

// view returns the layout, with the indexed dimension, if dim is one, first and as a table.
func (l *Layout) view(dim int, steps int64) stride.View {
	if dim < 0 {
		return stride.View{Offset: l.Offset, Strides: l.Strides}
	}
	v := stride.View{Offset: l.Offset, Strides: toFront(l.Strides, dim), Table: make([]int64, steps)}
	for i := range steps {
		if v.Table[i] = i * v.Strides[0]; l.Index != nil {
			v.Table[i] = l.Index[i] * v.Strides[0]
		}
	}
	return v
}

// planTensor returns nil for a tensor with no elements.
func planTensor(kind wire.Kind, local *Layout, localSize int, remote *Layout, remoteSize int) (*stride.Plan, error) {
	shape, err := local.check("local", localSize, kind == wire.Read)
	if err != nil {
		return nil, err
	}
	theirs, err := remote.check("remote", remoteSize, kind == wire.Write)
	switch {
	case err != nil:
		return nil, err
	case !slices.Equal(shape, theirs) || local.ItemSize != remote.ItemSize:
		return nil, invalid("the shapes differ: %v of %d bytes here, and %v of %d bytes in the owner", shape, local.ItemSize, theirs, remote.ItemSize)
	case local.Index != nil && remote.Index != nil && local.Dim != remote.Dim:
		return nil, invalid("the two indexes are along different dimensions, %d and %d", local.Dim, remote.Dim)
	case slices.Contains(shape, 0):
		return nil, nil
	}
	dim, steps := -1, int64(0)
	for _, l := range []*Layout{local, remote} {
		if l.Index != nil {
			dim, steps = l.Dim, shape[l.Dim]
		}
	}
	p := stride.Plan{Shape: shape, Run: local.ItemSize, Local: local.view(dim, steps), Remote: remote.view(dim, steps)}
	if dim >= 0 {
		p.Shape = toFront(shape, dim)
	}
	p = p.Simplify()
	return &p, nil
}

// plannedCopy is one copy that has passed the checks that need no other operation.
type plannedCopy struct {
	buffer *wire.Handle
	op     transport.Op
	plan   *stride.Plan   // nil if it has no elements
	ranges []transport.Op // nil unless its runs go one by one
}

func (c *plannedCopy) footprints() []stride.Footprint {
	if c.plan == nil {
		return nil
	}
	return footprints(c.plan, c.op.Local, c.ranges)
}

// addCopies adds an operation for each of the copies of one local tensor, or refuses them all.
func (a *Action) addCopies(kind wire.Kind, copies []shard.Copy, local []byte, options []Option) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	planned := make([]plannedCopy, len(copies))
	for i := range copies {
		var err error
		if planned[i], err = a.planCopy(kind, &copies[i], a.count+i, local, options); err != nil {
			return err
		}
	}
	if kind == wire.Read && len(planned) > 1 {
		among := newClaims()
		for i := range planned {
			if err := among.claimAll(planned[i].footprints(), true); err != nil {
				return err
			}
		}
	}
	err := a.claims.claimLazily(func() (all []stride.Footprint) {
		for i := range planned {
			all = append(all, planned[i].footprints()...)
		}
		return all
	}, kind == wire.Read)
	if err != nil {
		return err
	}
	for i := range planned {
		switch c, h := &planned[i], planned[i].buffer; {
		case c.plan == nil:
			a.group(kind, h, &c.op).add(c.op)
		case c.ranges == nil:
			a.staged = append(a.staged, staged{a.peer(h.Owner), stage.Job{Kind: kind, Plan: *c.plan, Op: c.op, Offers: h.Offers, GPU: h.GPU}})
		default:
			a.group(kind, h, &c.op).adopt(c.ranges)
		}
	}
	a.count += len(planned)
	return nil
}

// planCopy is called with a.mu held.
func (a *Action) planCopy(kind wire.Kind, c *shard.Copy, index int, local []byte, options []Option) (p plannedCopy, err error) {
	h := c.Buffer
	if p.op, err = newBareOp(kind, h, local, options); err != nil {
		return p, err
	}
	p.buffer, p.op.Index = h, index
	if p.plan, err = planTensor(kind, (*Layout)(&c.Local), len(local), (*Layout)(&c.Remote), int(h.Size)); err != nil {
		return p, err
	}
	if p.plan == nil { // it still has to fail if the buffer was dropped
		p.op.Local, p.op.Backing, p.op.Remote.Size = nil, nil, 0
		return p, nil
	}
	if s := a.manager.server.Load(); s.owns(h) {
		if err := s.checkTensorOverlap(p.plan, &p.op); err != nil {
			return p, err
		}
	}
	if p.op.Backing == nil && h.Offers&wire.Verbs != 0 {
		p.op.Backing = a.newBacking(local)
	}
	if p.plan.Direct() {
		p.ranges = stage.Ranges(p.plan, p.op)
	}
	return p, nil
}

// footprints returns the local bytes of a plan, which has those operations if it is direct.
func footprints(p *stride.Plan, local []byte, ops []transport.Op) (all []stride.Footprint) {
	if p.Local.Table == nil || ops == nil {
		return footprintsOf(p.Shape, p.Run, p.Local, local)
	}
	for _, op := range ops {
		all = append(all, spanOf(op.Local).footprint())
	}
	return all
}

func footprintsOf(shape []int64, run int64, v stride.View, memory []byte) (all []stride.Footprint) {
	v.Offset += int64(transport.AddressOf(memory))
	if v.Table == nil {
		return []stride.Footprint{stride.NewFootprint(shape, run, v)}
	}
	step := stride.NewFootprint(shape[1:], run, stride.View{Offset: v.Offset, Strides: v.Strides[1:]})
	for _, place := range v.Table {
		all = append(all, step.Shift(place))
	}
	return all
}

// checkTensorOverlap is checkOverlap for a tensor.
func (s *server) checkTensorOverlap(p *stride.Plan, op *transport.Op) error {
	own := s.memoryOf(&op.Remote)
	if own == nil || !spanOf(own).overlaps(spanOf(op.Local)) {
		return nil
	}
	local, remote := footprintsOf(p.Shape, p.Run, p.Local, op.Local), footprintsOf(p.Shape, p.Run, p.Remote, own)
	if slices.Equal(p.Local.Strides, p.Remote.Strides) && slices.EqualFunc(local, remote, func(a, b stride.Footprint) bool { return a.Start == b.Start }) {
		return nil
	}
	c := newClaims()
	_ = c.claimAll(remote, false) // the first claims cannot race
	if c.claimAll(local, true) != nil {
		return invalid("data race: the local tensor overlaps the buffer's own elements in %v", spanOf(own))
	}
	return nil
}
