// Package stride is the arithmetic of moving a tensor between two layouts.
// Everything here is in bytes.
package stride

import (
	"cmp"
	"math"
	"slices"
)

// MaxDims is how many dimensions a tensor may have.
const MaxDims = 1024

// View says where each element lies.
type View struct {
	Offset  int64
	Strides []int64
	// Table, if not nil, gives the place of each step along the first dimension,
	// instead of its stride.
	Table []int64
}

// Dense returns the view that packs runs tightly, the last dimension fastest.
func Dense(shape []int64, run int64) View {
	v := View{Strides: make([]int64, len(shape))}
	for d := len(shape) - 1; d >= 0; d-- {
		v.Strides[d], run = run, run*shape[d]
	}
	return v
}

func (v *View) step(dim int, i int64) int64 {
	if dim == 0 && v.Table != nil {
		return v.Table[i]
	}
	return i * v.Strides[dim]
}

// Bounds returns the first byte of a view that has elements, and the one after
// its last. It fails if they are too far off to compute, so it can be given
// what a peer has sent.
func (v *View) Bounds(shape []int64, run int64) (low, high int64, ok bool) {
	low, high = v.Offset, v.Offset+run
	reach := math.Abs(float64(v.Offset)) + float64(run)
	for d, n := range shape {
		first, last := int64(0), (n-1)*v.Strides[d]
		if d == 0 && v.Table != nil {
			first, last = slices.Min(v.Table), slices.Max(v.Table)
			reach += math.Abs(float64(first)) + math.Abs(float64(last))
		} else {
			reach += math.Abs(float64(n) * float64(v.Strides[d]))
		}
		low, high = low+min(first, last), high+max(first, last)
	}
	return low, high, reach < 1<<62
}

// Plan is a copy of runs of bytes that are contiguous on both sides. No
// dimension of it is empty.
type Plan struct {
	Shape         []int64
	Run           int64
	Local, Remote View
}

func abs(n int64) int64 { return max(n, -n) }

// Simplify returns the same copy with the fewest dimensions and the longest
// runs, in the order of the remote memory.
func (p Plan) Simplify() Plan {
	type dim struct{ n, local, remote int64 }
	out := Plan{Run: p.Run, Local: View{Offset: p.Local.Offset, Table: p.Local.Table}, Remote: View{Offset: p.Remote.Offset, Table: p.Remote.Table}}
	var kept, dims []dim
	for i, n := range p.Shape {
		switch d := (dim{n, p.Local.Strides[i], p.Remote.Strides[i]}); {
		case i == 0 && (p.Local.Table != nil || p.Remote.Table != nil):
			kept = append(kept, d)
		case n > 1 && d.remote < 0:
			out.Local.Offset, out.Remote.Offset = out.Local.Offset+(n-1)*d.local, out.Remote.Offset+(n-1)*d.remote
			dims = append(dims, dim{n, -d.local, -d.remote})
		case n > 1:
			dims = append(dims, d)
		}
	}
	// Innermost first, and what an expanded source repeats last.
	slices.SortStableFunc(dims, func(a, b dim) int { return cmp.Compare(uint64(a.remote-1), uint64(b.remote-1)) })
	var merged []dim
	for _, d := range dims {
		switch last := len(merged) - 1; {
		case last < 0 && d.local == out.Run && d.remote == out.Run:
			out.Run *= d.n
		case last >= 0 && d.local == merged[last].n*merged[last].local && d.remote == merged[last].n*merged[last].remote:
			merged[last].n *= d.n
		default:
			merged = append(merged, d)
		}
	}
	slices.Reverse(merged)
	for _, d := range append(kept, merged...) {
		out.Shape, out.Local.Strides, out.Remote.Strides = append(out.Shape, d.n), append(out.Local.Strides, d.local), append(out.Remote.Strides, d.remote)
	}
	return out
}

// Runs returns how many runs the plan has.
func (p *Plan) Runs() int64 {
	runs := int64(1)
	for _, n := range p.Shape {
		runs *= n
	}
	return runs
}

// Direct reports whether the runs are better moved one by one than packed:
// they are few, or long enough to pay for a range each.
func (p *Plan) Direct() bool {
	runs := p.Runs()
	return runs <= 32 || p.Run >= 1<<10 && runs <= 1<<18 || p.Run >= 16<<10
}

// EachRun calls f for each run, joining those that touch on both sides.
func (p *Plan) EachRun(f func(local, remote, size int64)) {
	var local, remote, size int64
	var walk func(dim int, l, r int64)
	walk = func(dim int, l, r int64) {
		if dim < len(p.Shape) {
			for i := range p.Shape[dim] {
				walk(dim+1, l+p.Local.step(dim, i), r+p.Remote.step(dim, i))
			}
			return
		}
		if size > 0 && (l != local+size || r != remote+size) {
			f(local, remote, size)
			size = 0
		}
		if size == 0 {
			local, remote = l, r
		}
		size += p.Run
	}
	walk(0, p.Local.Offset, p.Remote.Offset)
	f(local, remote, size)
}

// Chunks cuts a plan that has dimensions into parts of at most size bytes, and
// at most tableSize entries of a table. A run has to fit.
func (p *Plan) Chunks(size, tableSize int64) (count int64, chunk func(i int64) Plan) {
	split, inner := len(p.Shape)-1, p.Run // the dimensions after split stay whole
	for split > 0 && inner*p.Shape[split] <= size {
		split, inner = split-1, inner*p.Shape[split]
	}
	steps := size / inner
	if split == 0 && p.Remote.Table != nil {
		steps = min(steps, tableSize)
	}
	along := (p.Shape[split] + steps - 1) / steps
	count = along * (&Plan{Shape: p.Shape[:split]}).Runs()
	return count, func(i int64) Plan {
		first := i % along * steps
		b := Plan{Shape: slices.Clone(p.Shape[split:]), Run: p.Run}
		b.Shape[0] = min(steps, b.Shape[0]-first)
		part := func(v *View) View {
			out := View{Offset: v.Offset, Strides: v.Strides[split:]}
			if split == 0 && v.Table != nil {
				out.Table = v.Table[first:][:b.Shape[0]]
				return out
			}
			out.Offset += v.step(split, first)
			for d, outer := split-1, i/along; d >= 0; d, outer = d-1, outer/p.Shape[d] {
				out.Offset += v.step(d, outer%p.Shape[d])
			}
			return out
		}
		b.Local, b.Remote = part(&p.Local), part(&p.Remote)
		return b
	}
}
