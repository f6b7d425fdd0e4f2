package plan

import (
	"slices"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/stride"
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

func invalid(format string, args ...any) error { return fault.Errorf(fault.Invalid, format, args...) }

// maxElements keeps every product of a shape from overflowing.
const maxElements = 1 << 48

// check returns the shape of the elements that the layout selects, within memory of that size.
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

// view returns the layout as a [stride.View]. Unless dim is negative, that dimension comes
// first, with a table of the offsets of its steps.
func (l *Layout) view(dim int, steps int64) stride.View {
	if dim < 0 {
		return stride.View{Offset: l.Offset, Strides: l.Strides}
	}
	v := stride.View{Offset: l.Offset, Strides: toFront(l.Strides, dim), Table: make([]int64, steps)}
	for i := range steps {
		v.Table[i] = i * v.Strides[0]
		if l.Index != nil {
			v.Table[i] = l.Index[i] * v.Strides[0]
		}
	}
	return v
}

// pairLayouts checks two layouts against each other and returns the copy between them, or nil
// if they have no elements.
func pairLayouts(kind wire.Kind, local *Layout, localSize int, remote *Layout, remoteSize int) (*stride.Plan, error) {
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
