package stride

import (
	"cmp"
	"math"
	"slices"
	"sort"
)

// Uncovered returns, in order, the indexes of the targets that have a byte that no write has.
func Uncovered(targets, writes []Footprint) []int {
	missed := make([]bool, len(targets))
	var written []piece // in order, with gaps between them
	sample(pieces(targets, writes), math.MinInt64, math.MaxInt64, func(spans []piece) bool {
		written = written[:0]
		for _, s := range spans {
			switch last := len(written) - 1; {
			case s.id < len(targets):
			case last >= 0 && s.Start <= written[last].End:
				written[last].End = max(written[last].End, s.End)
			default:
				written = append(written, s)
			}
		}
		for _, s := range spans {
			if s.id < len(targets) {
				i := sort.Search(len(written), func(i int) bool { return written[i].End >= s.End })
				missed[s.id] = missed[s.id] || i == len(written) || written[i].Start > s.Start
			}
		}
		return true
	})
	var indexes []int
	for i := range missed {
		if missed[i] {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

// Overlapping reports whether any two of the writes share a byte.
func Overlapping(writes []Footprint) bool {
	return !sample(pieces(nil, writes), math.MinInt64, math.MaxInt64, func(spans []piece) bool {
		furthest := spans[0]
		for _, s := range spans[1:] {
			if s.Start < furthest.End && s.id != furthest.id {
				return false
			}
			if s.End > furthest.End {
				furthest = s
			}
		}
		return true
	})
}

// A piece is some of the bytes of the footprint numbered id.
type piece struct {
	Footprint
	id int
}

// pieces numbers the footprints, targets first, and leaves out the empty ones.
func pieces(targets, writes []Footprint) []piece {
	all := make([]piece, 0, len(targets)+len(writes))
	for id, f := range slices.Concat(targets, writes) {
		if f.run > 0 {
			all = append(all, piece{f.simplest(), id})
		}
	}
	return all
}

// simplest returns the same bytes with the fewest dimensions, all of different strides.
func (f Footprint) simplest() Footprint {
	var dims []repeat
	for _, d := range f.dims {
		switch last := len(dims) - 1; {
		case last < 0 && d.stride <= f.run:
			f.run += (d.n - 1) * d.stride
		case last >= 0 && d.stride%dims[last].stride == 0 && d.stride/dims[last].stride <= dims[last].n:
			dims[last].n += (d.n - 1) * (d.stride / dims[last].stride)
		default:
			dims = append(dims, d)
		}
	}
	f.dims = dims
	return f
}

// rows returns the longest stride, which is zero for contiguous bytes, and its first step.
func (p piece) rows() (stride int64, first piece) {
	if p.Contiguous() {
		return 0, p
	}
	outer := p.dims[len(p.dims)-1]
	p.dims, p.End = p.dims[:len(p.dims)-1], p.End-(outer.n-1)*outer.stride
	return outer.stride, p
}

// repeats reports whether, from Start to End, the piece's bytes repeat with that period.
func (p piece) repeats(period int64) bool {
	stride, first := p.rows()
	return stride == 0 || period%stride == 0 && first.End-first.Start <= stride
}

func longestStride(all []piece) (longest int64) {
	for _, p := range all {
		stride, _ := p.rows()
		longest = max(longest, stride)
	}
	return longest
}

// sample calls visit with stretches of the addresses from low up to high, each as the
// contiguous pieces in it, in order. It leaves out stretches that only repeat another: every
// set of footprints that shares some byte does so in a stretch visited. It stops and returns
// false once visit does. It may overwrite all.
func sample(all []piece, low, high int64, visit func(spans []piece) bool) bool {
	if len(all) == 0 {
		return true
	}
	slices.SortFunc(all, func(a, b piece) int { return cmp.Compare(a.Start, b.Start) })
	period := longestStride(all)
	if period == 0 {
		for i, p := range all {
			all[i].Footprint = Span(max(p.Start, low), min(p.End, high))
		}
		return visit(all)
	}
	var active []piece
	edges := bands(all, low, high, period)
	for i, end := range edges[1:] {
		start := edges[i]
		for ; len(all) > 0 && all[0].Start < end; all = all[1:] {
			active = append(active, all[0])
		}
		active = slices.DeleteFunc(active, func(p piece) bool { return p.End <= start })
		row := period
		if longestStride(active) < period {
			row = end - start
		} else if !slices.ContainsFunc(active, func(p piece) bool { return !p.repeats(period) }) {
			end = min(end, start+period) // the other rows are like the first
		}
		for ; start < end; start += row {
			stop := min(start+row, end)
			if !sample(unroll(active, start, stop, period), start, stop, visit) {
				return false
			}
		}
	}
	return true
}

// bands cuts the addresses into rows of period bytes, and returns the edges of bands of
// them. A row in which a piece starts or ends is a band by itself. The pieces are in order.
func bands(all []piece, low, high, period int64) []int64 {
	low = max(low, all[0].Start)
	high = min(high, slices.MaxFunc(all, func(a, b piece) int { return cmp.Compare(a.End, b.End) }).End)
	edges := []int64{low, high}
	for _, p := range all {
		for _, at := range [...]int64{p.Start, p.End} {
			if low < at && at < high {
				row := at - (at-low)%period
				edges = append(edges, row, min(row+period, high))
			}
		}
	}
	slices.Sort(edges)
	return slices.Compact(edges)
}

// unroll returns the pieces, with each that has that stride replaced by those of its steps
// that reach between low and high.
func unroll(all []piece, low, high, period int64) []piece {
	out := make([]piece, 0, len(all))
	for _, p := range all {
		stride, step := p.rows()
		if stride != period {
			out = append(out, p)
			continue
		}
		if step.End <= low {
			step.Footprint = step.Shift(((low-step.End)/period + 1) * period)
		}
		for ; step.Start < high && step.End <= p.End; step.Footprint = step.Shift(period) {
			out = append(out, step)
		}
	}
	return out
}
