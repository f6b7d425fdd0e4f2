// Package shard is the algebra of a tensor whose boxes lie in several buffers: views of it,
// which of its replicas to use, and the copies between it and local memory. It does no I/O.
package shard

import (
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/wire"
)

// A Pick is one item of basic indexing: Count steps along a dimension, from Start.
type Pick struct {
	Start, Step, Count int64
	Kind               PickKind
}

// PickKind says what a Pick does to the dimensions.
type PickKind int

// The kinds.
const (
	Slice   PickKind = iota // keeps its dimension
	Index                   // takes one step, and removes its dimension
	NewAxis                 // adds a dimension of one, and uses none up
)

func invalid(format string, args ...any) error { return fault.Errorf(fault.Invalid, format, args...) }

// View returns the part of a tensor that the picks select. They have to use up every dimension.
func View(t *wire.Tensor, picks []Pick) (wire.Tensor, error) {
	view, dim := *t, 0
	view.Shape, view.Shards, view.View = []int64{}, nil, true
	for _, p := range picks {
		if p.Kind == NewAxis {
			view.Shape = append(view.Shape, 1)
			continue
		}
		if dim == len(t.Shape) || !p.fits(t.Shape[dim]) {
			return view, invalid("the index is out of range for a tensor of shape %s", Format(t.Shape))
		}
		if dim++; p.Kind == Slice {
			view.Shape = append(view.Shape, p.Count)
		}
	}
	if dim < len(t.Shape) {
		return view, invalid("the index has too few dimensions for a tensor of shape %s", Format(t.Shape))
	}
	for i := range t.Shards {
		if part, ok := take(&t.Shards[i], picks); ok {
			view.Shards = append(view.Shards, part)
		}
	}
	if view.Shards == nil { // one shard stays, to say whose it was
		view.Shards = []wire.Shard{{Buffer: t.Shards[0].Buffer, Origin: []int64{0}, Shape: []int64{0}, Strides: []int64{0}}}
	}
	if !view.Valid() {
		return view, invalid("a view cannot have shape %s", Format(view.Shape))
	}
	return view, nil
}

// Box returns the picks of the box that has that shape, at origin.
func Box(origin, shape []int64) []Pick {
	picks := make([]Pick, len(shape))
	for d := range picks {
		picks[d] = Pick{Start: origin[d], Step: 1, Count: shape[d]}
	}
	return picks
}

func (p Pick) fits(size int64) bool {
	switch {
	case p.Count < 0 || p.Step == 0 || p.Kind == Index && p.Count != 1:
		return false
	case p.Count == 0:
		return true
	case p.Start < 0 || p.Start >= size:
		return false
	case p.Step > 0:
		return p.Count-1 <= (size-1-p.Start)/p.Step
	}
	return p.Count-1 <= -(p.Start / p.Step)
}

// take returns what is left of a shard in the view, if that has any elements.
func take(s *wire.Shard, picks []Pick) (wire.Shard, bool) {
	part, dim := wire.Shard{Buffer: s.Buffer, Offset: s.Offset, Origin: []int64{}, Shape: []int64{}, Strides: []int64{}}, 0
	if s.Empty() {
		return part, false
	}
	for _, p := range picks {
		first, count, stride := int64(0), int64(1), int64(0)
		if p.Kind != NewAxis {
			if first, count = p.within(s.Origin[dim], s.Origin[dim]+s.Shape[dim]); count == 0 {
				return part, false
			}
			part.Offset += (p.Start + first*p.Step - s.Origin[dim]) * s.Strides[dim]
			if count > 1 {
				stride = p.Step * s.Strides[dim]
			}
			dim++
		}
		if p.Kind != Index {
			part.Origin, part.Shape, part.Strides = append(part.Origin, first), append(part.Shape, count), append(part.Strides, stride)
		}
	}
	return part, true
}

// within returns the first of the pick's steps that lies from low up to high, and how many do.
func (p Pick) within(low, high int64) (first, count int64) {
	start, step := p.Start, p.Step
	if p.Count <= 1 {
		step = 1
	} else if step < 0 { // mirror everything
		start, step, low, high = -start, -step, 1-high, 1-low
	}
	first = min(stepsBelow(low, start, step), p.Count)
	return first, min(stepsBelow(high, start, step), p.Count) - first
}
