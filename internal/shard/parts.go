package shard

import (
	"cmp"
	"slices"

	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/wire"
)

// Flat is a strided view of a tensor taken as row-major, in elements (what torch's
// as_strided takes). Strides are not negative, and may be zero.
type Flat struct {
	Offset         int64
	Shape, Strides []int64
}

// Part is those of a view's elements that lie in one shard. Remote (within the shard's
// buffer, as Shard.Offset is) and Local are in bytes, with no Table.
type Part struct {
	Shard  int // an index into the tensor's Shards
	Shape  []int64
	Remote stride.View
	Local  []stride.View
}

const (
	maxParts = 1 << 16
	maxCuts  = 16 * maxParts // bounds the work on pieces that turn out to miss a shard
)

// ErrScattered is the error of a view that would need too many parts.
var ErrScattered = invalid("the view is too scattered: it would need more than %d copies", maxParts)

// Parts cuts a view at the shards, of which it takes one of each set of replicas. Each of
// local is a view of from.Shape, and Part.Local has the same parts of them.
//
// A part has the view's dimensions in order, except that one which runs over several of
// the tensor's is split into as many.
func Parts(t *wire.Tensor, from Flat, local []stride.View, choice Choice) ([]Part, error) {
	want, err := from.elements(t.Shape)
	if err != nil {
		return nil, err
	}
	for _, v := range local {
		if len(v.Strides) != len(from.Shape) || v.Table != nil {
			return nil, invalid("a tensor of shape %s needs as many strides, and no index", Format(from.Shape))
		}
	}
	if want == 0 {
		return nil, nil
	}
	c := cutter{
		tensor: t, local: local, choice: choice,
		offset: from.Offset, at: make([]int64, len(t.Shape)), first: make([]int64, len(from.Shape)),
		axes: make([]axis, len(from.Shape)),
	}
	for d, n := range from.Shape {
		c.axes[d] = c.axis(d, 1, n, from.Strides[d])
	}
	c.align()
	switch {
	case c.scattered():
		return nil, ErrScattered
	case c.have != want:
		return nil, incomplete(c.have, want)
	}
	return c.parts, nil
}

// elements returns how many the view has, if it lies within a tensor of that shape.
func (f *Flat) elements(whole []int64) (int64, error) {
	negative := func(n int64) bool { return n < 0 }
	if len(f.Strides) != len(f.Shape) || len(f.Shape) > stride.MaxDims || f.Offset < 0 ||
		slices.ContainsFunc(f.Shape, negative) || slices.ContainsFunc(f.Strides, negative) {
		return 0, invalid("a view cannot have shape %s, strides %s and offset %d", Format(f.Shape), Format(f.Strides), f.Offset)
	}
	if slices.Contains(f.Shape, 0) {
		return 0, nil
	}
	count, room := int64(1), Elements(whole)-1-f.Offset
	for d, n := range f.Shape {
		if n > wire.MaxTensorSize/count {
			return 0, invalid("a view of shape %s has too many elements", Format(f.Shape))
		}
		count *= n
		if room < 0 || n > 1 && f.Strides[d] > room/(n-1) {
			room = -1
			break
		}
		room -= (n - 1) * f.Strides[d]
	}
	if room < 0 {
		return 0, invalid("a view of shape %s with strides %s at offset %d does not lie within %s",
			Format(f.Shape), Format(f.Strides), f.Offset, Format(whole))
	}
	return count, nil
}

// An axis is a dimension of the view, or a factor of one.
type axis struct {
	dim   int     // the view's dimension
	scale int64   // how many steps along dim one step is
	n     int64   // how many steps it has
	step  int64   // in the tensor's elements
	moves []int64 // step, as an index of the tensor
}

// A cutter walks over ever smaller pieces of a view. Each method leaves the piece as it found it.
type cutter struct {
	tensor *wire.Tensor
	local  []stride.View
	choice Choice

	// The piece in hand: its first element, as a place in the tensor, an index of the
	// tensor (which align sets) and an index of the view; and its axes.
	offset    int64
	at, first []int64
	axes      []axis

	parts         []Part
	have          int64 // elements in the parts
	aligned, cuts int   // how many pieces of each kind there have been
}

func (c *cutter) scattered() bool { return max(len(c.parts), c.aligned) > maxParts || c.cuts > maxCuts }

func (c *cutter) axis(dim int, scale, n, step int64) axis {
	if n == 1 {
		step = 0
	}
	a := axis{dim, scale, n, step, make([]int64, len(c.at))}
	c.unravel(a.moves, step)
	return a
}

func (c *cutter) unravel(index []int64, place int64) {
	for d, size := range slices.Backward(c.tensor.Shape) {
		index[d], place = place%size, place/size
	}
}

// narrow calls f with the piece cut down to count steps along an axis, if that is any.
func (c *cutter) narrow(a int, start, count int64, f func()) {
	if count <= 0 || c.scattered() {
		return
	}
	c.cuts++
	n := c.axes[a].n
	c.advance(a, start)
	c.axes[a].n = count
	f()
	c.axes[a].n = n
	c.advance(a, -start)
}

func (c *cutter) advance(a int, steps int64) {
	along := &c.axes[a]
	c.offset += steps * along.step
	c.first[along.dim] += steps * along.scale
	for d, move := range along.moves {
		c.at[d] += steps * move
	}
}

// last returns the piece's highest index along a dimension of the tensor, if none wraps around.
func (c *cutter) last(d int) int64 {
	last := c.at[d]
	for i := range c.axes {
		last += (c.axes[i].n - 1) * c.axes[i].moves[d]
	}
	return last
}

// widest returns the axis that moves furthest in one step along a dimension of the tensor,
// how far that is, and the highest index within its first step.
func (c *cutter) widest(d int) (a int, move, last int64) {
	for i := range c.axes {
		if c.axes[i].n > 1 && c.axes[i].moves[d] > move {
			a, move = i, c.axes[i].moves[d]
		}
	}
	return a, move, c.last(d) - (c.axes[a].n-1)*move
}

// align cuts the piece until no index of the tensor wraps around within it, so that it is
// a strided view of any shard. Then it shares the pieces out.
func (c *cutter) align() {
	c.unravel(c.at, c.offset)
	block := int64(1)
	for d, size := range slices.Backward(c.tensor.Shape) {
		block *= size
		if c.last(d) < size {
			continue
		}
		a, move, last := c.widest(d)
		n, head := c.axes[a].n, stepsBelow(size, last, move)
		// After a period, the indexes from d on are what they were.
		period := block / gcd(block, c.axes[a].step)
		if periods := (n - head%period) / period; periods > 1 {
			head %= period
			tail := head + periods*period
			c.narrow(a, 0, head, c.align)
			c.narrow(a, head, periods*period, func() { c.factor(a, period) })
			c.narrow(a, tail, n-tail, c.align)
		} else {
			head = max(head, 1)
			c.narrow(a, 0, head, c.align)
			c.narrow(a, head, n-head, c.align)
		}
		return
	}
	c.share()
}

// factor aligns the piece with one axis made into two, of which the inner has period steps.
func (c *cutter) factor(a int, period int64) {
	axes, inner := c.axes, c.axes[a]
	outer := c.axis(inner.dim, inner.scale*period, inner.n/period, inner.step*period)
	inner.n = period
	c.axes = slices.Concat(axes[:a], []axis{outer, inner}, axes[a+1:])
	c.align()
	c.axes = axes
}

// share clips an aligned piece to one of each set of replicas that it may reach.
func (c *cutter) share() {
	c.aligned++
	shards := c.tensor.Shards
	reached := make([]int, 0, 64)
	for i := range shards {
		if s := &shards[i]; !s.Empty() && c.reaches(s) {
			reached = append(reached, i)
		}
	}
	byBox := func(i, j int) int {
		return cmp.Or(slices.Compare(shards[i].Origin, shards[j].Origin), slices.Compare(shards[i].Shape, shards[j].Shape))
	}
	slices.SortStableFunc(reached, byBox)
	c.parts = slices.Grow(c.parts, len(reached))
	replicas := make([]*wire.Shard, 0, 8)
	for ; len(reached) > 0; reached = reached[len(replicas):] {
		replicas = replicas[:0]
		for _, i := range reached {
			if byBox(reached[0], i) != 0 {
				break
			}
			replicas = append(replicas, &shards[i])
		}
		c.clip(reached[slices.Index(replicas, c.choice.of(replicas))])
	}
}

// reaches reports whether the box around an aligned piece meets a shard.
func (c *cutter) reaches(s *wire.Shard) bool {
	for d, at := range c.at {
		if at >= s.Origin[d]+s.Shape[d] || c.last(d) < s.Origin[d] {
			return false
		}
	}
	return true
}

// clip adds the parts of an aligned piece that lie in a shard.
func (c *cutter) clip(shard int) {
	s := &c.tensor.Shards[shard]
	if !c.reaches(s) {
		return
	}
	for d, at := range c.at {
		low, high := s.Origin[d], s.Origin[d]+s.Shape[d]
		if low <= at && c.last(d) < high {
			continue
		}
		// The steps that lie wholly within the bounds stay together. Those that cross one go singly.
		a, move, last := c.widest(d)
		n, again := c.axes[a].n, func() { c.clip(shard) }
		inside, beyond := stepsBelow(low, at, move), min(stepsBelow(high, last, move), n)
		for i, end := stepsBelow(low, last, move), min(stepsBelow(high, at, move), n); i < end && !c.scattered(); {
			count := int64(1)
			if i == inside {
				count = max(beyond-inside, 1)
			}
			c.narrow(a, i, count, again)
			i += count
		}
		return
	}
	c.add(shard)
}

// add makes a part of a piece that lies within a shard.
func (c *cutter) add(shard int) {
	s, dims := &c.tensor.Shards[shard], len(c.axes)
	numbers := make([]int64, (2+len(c.local))*dims)
	list := func(i int) []int64 { return numbers[i*dims:][:dims:dims] }
	p := Part{shard, list(0), stride.View{Offset: s.Offset, Strides: list(1)}, make([]stride.View, len(c.local))}
	for d, at := range c.at {
		p.Remote.Offset += (at - s.Origin[d]) * s.Strides[d]
	}
	for i := range c.axes {
		p.Shape[i] = c.axes[i].n
		for d, move := range c.axes[i].moves {
			p.Remote.Strides[i] += min(move, s.Shape[d]) * s.Strides[d] // only a lone step can be longer
		}
	}
	for l, whole := range c.local {
		v := stride.View{Offset: whole.Offset, Strides: list(2 + l)}
		for d, first := range c.first {
			v.Offset += first * whole.Strides[d]
		}
		for i := range c.axes {
			v.Strides[i] = c.axes[i].scale * whole.Strides[c.axes[i].dim]
		}
		p.Local[l] = v
	}
	c.parts, c.have = append(c.parts, p), c.have+Elements(p.Shape)
}

// stepsBelow returns how many of start, start+step and so on are less than bound.
func stepsBelow(bound, start, step int64) int64 { return (max(bound-start, 0) + step - 1) / step }

func gcd(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
