package stride

import (
	"cmp"
	"slices"
	"unsafe"
)

type axis struct{ n, to, from int64 }

// Copy copies from one view to another. Both have to lie within their memory.
func Copy(shape []int64, run int64, dst []byte, to View, src []byte, from View) {
	p := Plan{shape, run, to, from}.Simplify()
	var axes []axis
	for d, n := range p.Shape {
		axes = append(axes, axis{n, p.Local.Strides[d], p.Remote.Strides[d]})
	}
	c := copier{dst: unsafe.Pointer(unsafe.SliceData(dst)), src: unsafe.Pointer(unsafe.SliceData(src)), run: p.Run}
	if p.Local.Table == nil && p.Remote.Table == nil {
		c.copy(arrange(axes), p.Local.Offset, p.Remote.Offset)
		return
	}
	inner := arrange(axes[1:])
	for i := range p.Shape[0] {
		c.copy(inner, p.Local.Offset+p.Local.step(0, i), p.Remote.Offset+p.Remote.step(0, i))
	}
}

// arrange takes axes in the source's order, and makes the destination's fastest
// the last. So the last two are those worth tiling.
func arrange(axes []axis) []axis {
	axes = append([]axis{{n: 1}, {n: 1}}[min(len(axes), 2):], axes...)
	cost := func(a axis) uint64 { return uint64(abs(a.to) - 1) } // padding comes last
	fastest := slices.MinFunc(axes, func(a, b axis) int { return cmp.Compare(cost(a), cost(b)) })
	at := slices.Index(axes, fastest)
	return append(slices.Delete(axes, at, at+1), fastest)
}

type copier struct {
	dst, src unsafe.Pointer
	run      int64
}

func (c *copier) copy(axes []axis, to, from int64) {
	outer, inner := axes[0], axes[1]
	if len(axes) > 2 {
		for i := range outer.n {
			c.copy(axes[1:], to+i*outer.to, from+i*outer.from)
		}
		return
	}
	// For a transpose, a tile keeps in cache the lines that one side crosses.
	tile := inner.n
	if outer.n > 1 && abs(outer.from) < abs(inner.from) {
		tile = 16
	}
	const band = 256
	for first := int64(0); first < outer.n; first += band {
		for start := int64(0); start < inner.n; start += tile {
			c.tile(axis{min(band, outer.n-first), outer.to, outer.from}, axis{min(tile, inner.n-start), inner.to, inner.from},
				to+first*outer.to+start*inner.to, from+first*outer.from+start*inner.from)
		}
	}
}

func (c *copier) tile(outer, inner axis, to, from int64) {
	dst, src := unsafe.Add(c.dst, to), unsafe.Add(c.src, from)
	switch c.run {
	case 1:
		move[uint8](dst, src, outer, inner)
	case 2:
		move[uint16](dst, src, outer, inner)
	case 4:
		move[uint32](dst, src, outer, inner)
	case 8:
		move[uint64](dst, src, outer, inner)
	case 16:
		move[[2]uint64](dst, src, outer, inner)
	default:
		for i := range outer.n {
			for j := range inner.n {
				copy(unsafe.Slice((*byte)(unsafe.Add(dst, i*outer.to+j*inner.to)), c.run),
					unsafe.Slice((*byte)(unsafe.Add(src, i*outer.from+j*inner.from)), c.run))
			}
		}
	}
}

func move[T any](dst, src unsafe.Pointer, outer, inner axis) {
	for i := range outer.n {
		to, from := i*outer.to, i*outer.from
		for range inner.n {
			*(*T)(unsafe.Add(dst, to)) = *(*T)(unsafe.Add(src, from))
			to, from = to+inner.to, from+inner.from
		}
	}
}
