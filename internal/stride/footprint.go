package stride

import (
	"cmp"
	"slices"
)

// Footprint is a set of addresses: a run, repeated along some dimensions.
type Footprint struct {
	Start, End int64 // its first byte, and the one after its last
	run        int64
	dims       []repeat // the shortest stride first
}

type repeat struct{ stride, n int64 }

// Span returns the footprint of contiguous bytes.
func Span(start, end int64) Footprint { return Footprint{Start: start, End: end, run: end - start} }

// NewFootprint returns the bytes that a view with no table covers.
func NewFootprint(shape []int64, run int64, v View) Footprint {
	if slices.Contains(shape, 0) {
		return Span(v.Offset, v.Offset)
	}
	f := Footprint{run: run}
	f.Start, f.End, _ = v.Bounds(shape, run)
	var dims []repeat
	for d, n := range shape {
		if n > 1 {
			dims = append(dims, repeat{abs(v.Strides[d]), n})
		}
	}
	slices.SortFunc(dims, func(a, b repeat) int { return cmp.Compare(a.stride, b.stride) })
	for _, d := range dims {
		if len(f.dims) == 0 && d.stride == f.run {
			f.run *= d.n
		} else {
			f.dims = append(f.dims, d)
		}
	}
	return f
}

// Shift returns the footprint at another address.
func (f Footprint) Shift(by int64) Footprint {
	f.Start, f.End = f.Start+by, f.End+by
	return f
}

// Contiguous reports whether the footprint is all of Start to End, once.
func (f Footprint) Contiguous() bool { return len(f.dims) == 0 }

// Distinct reports whether no byte is covered twice, as by an expanded tensor.
func (f Footprint) Distinct() bool {
	// Two elements meet if, along the longest stride where they differ, the later
	// ones meet the first.
	for d, along := range f.dims {
		inner := Footprint{End: f.run, run: f.run, dims: f.dims[:d]}
		for _, r := range inner.dims {
			inner.End += (r.n - 1) * r.stride
		}
		later := inner.Shift(along.stride)
		later.dims, later.End = append(slices.Clone(inner.dims), repeat{along.stride, along.n - 1}), later.End+(along.n-2)*along.stride
		if inner.Intersects(later) {
			return false
		}
	}
	return true
}

// maxSearch bounds the work of Intersects. Equal strides need a few steps.
const maxSearch = 1 << 14

// Intersects reports whether two footprints share a byte, or may: it gives up
// on strides that interleave oddly.
func (f Footprint) Intersects(g Footprint) bool {
	if f.Start >= g.End || g.Start >= f.End {
		return false
	}
	// A byte is shared if steps along f's dimensions, forward from its start, and
	// along g's, backward from its end, cover the distance to within the two runs.
	// Steps of one stride are interchangeable.
	var steps []repeat
	for _, d := range slices.SortedFunc(slices.Values(slices.Concat(f.dims, g.dims)), func(a, b repeat) int { return cmp.Compare(b.stride, a.stride) }) {
		if last := len(steps) - 1; last >= 0 && steps[last].stride == d.stride {
			steps[last].n += d.n - 1
		} else if d.stride > 0 {
			steps = append(steps, d)
		}
	}
	budget := maxSearch
	var covers func(steps []repeat, distance, reach int64) bool
	covers = func(steps []repeat, distance, reach int64) bool {
		if budget--; len(steps) == 0 || budget < 0 {
			return true
		}
		d := steps[0]
		reach -= (d.n - 1) * d.stride
		for k := min(distance/d.stride, d.n-1); k >= 0 && distance-k*d.stride <= reach; k-- {
			if covers(steps[1:], distance-k*d.stride, reach) {
				return true
			}
		}
		return false
	}
	return covers(steps, g.End-1-f.Start, f.End-f.Start+g.End-g.Start-2)
}
