package shard

import (
	"slices"

	"monarch_rdma/internal/wire"
)

// Layout says where a tensor's elements lie within some memory, in bytes.
type Layout struct {
	Offset   int64 // of the element whose indexes are all zero
	ItemSize int64
	Shape    []int64
	Strides  []int64

	// Index, if not nil, picks and orders the steps along dimension Dim.
	Dim   int
	Index []int64
}

// Local describes a tensor in this process.
type Local struct {
	DType  string
	Layout Layout
	// If Whole is not nil, the tensor is the box at Origin of a larger one of that shape.
	Whole, Origin []int64
}

// Shape returns that of the whole tensor.
func (l *Local) Shape() []int64 {
	if l.Whole != nil {
		return l.Whole
	}
	return l.Layout.Shape
}

// Check refuses a description whose parts do not fit each other.
func (l *Local) Check() error {
	shape := l.Layout.Shape
	if len(l.Layout.Strides) != len(shape) || l.Layout.Index != nil {
		return invalid("a tensor of shape %s needs as many strides, and no index", Format(shape))
	}
	if l.Whole == nil {
		return nil
	}
	fits := len(l.Whole) == len(shape) && len(l.Origin) == len(shape)
	for d := 0; fits && d < len(shape); d++ {
		fits = shape[d] >= 0 && l.Origin[d] >= 0 && l.Origin[d] <= l.Whole[d]-shape[d]
	}
	if !fits {
		return invalid("a shard of shape %s at %s does not lie within %s", Format(shape), Format(l.Origin), Format(l.Whole))
	}
	return nil
}

// Exposed returns the handle of a local tensor whose memory is that buffer.
func (l *Local) Exposed(buffer wire.Handle) (wire.Tensor, error) {
	if err := l.Check(); err != nil {
		return wire.Tensor{}, err
	}
	s := wire.Shard{
		Buffer: buffer, Origin: make([]int64, len(l.Layout.Shape)), Shape: slices.Clone(l.Layout.Shape),
		Offset: l.Layout.Offset, Strides: slices.Clone(l.Layout.Strides),
	}
	copy(s.Origin, l.Origin)
	t := wire.Tensor{DType: l.DType, ItemSize: l.Layout.ItemSize, Shape: slices.Clone(l.Shape()), Shards: []wire.Shard{s}, Placed: l.Whole != nil}
	if !t.Valid() {
		return t, invalid("a tensor of shape %s with strides %s does not fit its %d bytes", Format(s.Shape), Format(s.Strides), buffer.Size)
	}
	return t, nil
}

// Copy is one strided copy between local memory and a buffer.
type Copy struct {
	Buffer        *wire.Handle
	Local, Remote Layout
}

// Copies returns what moves a tensor to or from local memory: a copy for each shard
// involved. A read takes one of each set of replicas, and a write all of them. A tensor
// with no elements gives one copy of nothing, which still fails if its buffer was dropped.
func Copies(kind wire.Kind, remote *wire.Tensor, local *Local, choice Choice) ([]Copy, error) {
	if err := sameType(remote, local); err != nil {
		return nil, err
	}
	if !slices.Equal(local.Shape(), remote.Shape) {
		return nil, invalid("the shapes differ: %s here, and %s in the owner", Format(local.Shape()), Format(remote.Shape))
	}
	if local.Whole != nil {
		box, err := View(remote, Box(local.Origin, local.Layout.Shape))
		if err != nil {
			return nil, err
		}
		remote = &box
	}
	shards, err := involved(kind, remote, choice)
	if err != nil || len(shards) == 0 {
		return nothing(remote), err
	}
	copies := make([]Copy, len(shards))
	for i, s := range shards {
		copies[i] = pair(&local.Layout, s, -1)
	}
	return copies, nil
}

// Indexes pairs steps along one dimension of two tensors. A nil list is every step in
// order, and negative numbers count from the end.
type Indexes struct {
	Dim           int
	Local, Remote []int64
}

// IndexedCopies is [Copies] for only those steps.
func IndexedCopies(kind wire.Kind, remote *wire.Tensor, local *Local, indexes Indexes, choice Choice) ([]Copy, error) {
	if err := sameType(remote, local); err != nil {
		return nil, err
	}
	dims, dim := len(remote.Shape), indexes.Dim
	switch {
	case local.Whole != nil:
		return nil, invalid("an index list cannot be used with a local DTensor or TensorShard")
	case dim < -dims || dim >= dims || len(local.Layout.Shape) != dims:
		return nil, invalid("cannot index dim %d of shapes %s here and %s in the owner", dim, Format(local.Layout.Shape), Format(remote.Shape))
	case dim < 0:
		dim += dims
	}
	here, there := indexed(local.Layout.Shape, dim, indexes.Local), indexed(remote.Shape, dim, indexes.Remote)
	if !slices.Equal(here, there) {
		return nil, invalid("the shapes differ after indexing: %s here, and %s in the owner", Format(here), Format(there))
	}
	ours, err := fromStart(indexes.Local, local.Layout.Shape[dim])
	if err != nil {
		return nil, err
	}
	theirs, err := fromStart(indexes.Remote, remote.Shape[dim])
	if err != nil || Elements(here) == 0 {
		return nothing(remote), err
	}
	shards, err := involved(kind, remote, choice)
	var copies []Copy
	for _, s := range shards {
		c := pair(&local.Layout, s, dim)
		c.Local.Index, c.Remote.Index = ours, theirs
		if start, size := s.Origin[dim], s.Shape[dim]; size != remote.Shape[dim] {
			c.Local.Index, c.Remote.Index = nil, nil
			for i, step := range theirs {
				if start <= step && step < start+size {
					c.Local.Index, c.Remote.Index = append(c.Local.Index, ours[i]), append(c.Remote.Index, step-start)
				}
			}
		}
		if len(c.Local.Index) > 0 {
			copies = append(copies, c)
		}
	}
	return copies, err
}

func indexed(shape []int64, dim int, index []int64) []int64 {
	if index != nil {
		shape = slices.Clone(shape)
		shape[dim] = int64(len(index))
	}
	return shape
}

// fromStart checks an index list, and returns it with every step counted from the start.
func fromStart(index []int64, size int64) ([]int64, error) {
	if index == nil {
		index = make([]int64, size)
		for i := range index {
			index[i] = int64(i)
		}
		return index, nil
	}
	steps := slices.Clone(index)
	for i, step := range steps {
		if step < -size || step >= size {
			return nil, invalid("index %d is out of range for a dimension of size %d", step, size)
		}
		if step < 0 {
			steps[i] += size
		}
	}
	return steps, nil
}

func sameType(remote *wire.Tensor, local *Local) error {
	if local.DType != remote.DType || local.Layout.ItemSize != remote.ItemSize {
		return invalid("the dtypes differ: %s here, and %s in the owner", local.DType, wire.Printable(remote.DType))
	}
	return local.Check()
}

func involved(kind wire.Kind, t *wire.Tensor, choice Choice) (shards []*wire.Shard, err error) {
	have := int64(0)
	for _, replicas := range Replicas(t.Shards) {
		have += Elements(replicas[0].Shape)
		if kind == wire.Read {
			shards = append(shards, choice.of(replicas))
		} else {
			shards = append(shards, replicas...)
		}
	}
	if want := Elements(t.Shape); have != want {
		return nil, incomplete(have, want)
	}
	return shards, nil
}

func incomplete(have, want int64) error {
	return invalid("this handle has only %d of the %d elements wanted: merge those of all ranks with StateDictBuffer.merge", have, want)
}

// pair matches a shard with its box of the local tensor, which along an indexed dim is all of it.
func pair(local *Layout, s *wire.Shard, dim int) Copy {
	box := Layout{Offset: local.Offset, ItemSize: local.ItemSize, Shape: slices.Clone(s.Shape), Strides: local.Strides, Dim: dim}
	for d, at := range s.Origin {
		if d == dim {
			box.Shape[d] = local.Shape[d]
		} else {
			box.Offset += at * local.Strides[d]
		}
	}
	return Copy{&s.Buffer, box, Layout{Offset: s.Offset, ItemSize: local.ItemSize, Shape: s.Shape, Strides: s.Strides, Dim: dim}}
}

func nothing(t *wire.Tensor) []Copy {
	empty := Layout{ItemSize: t.ItemSize, Shape: []int64{0}, Strides: []int64{0}}
	return []Copy{{&t.Shards[0].Buffer, empty, empty}}
}

// Word returns the bytes of a tensor of one 8-byte element, for an atomic.
func Word(t *wire.Tensor) (wire.Handle, error) {
	s := &t.Shards[0]
	if Elements(t.Shape) != 1 || t.ItemSize != 8 || len(t.Shards) != 1 || s.Empty() {
		return wire.Handle{}, invalid("an atomic needs one element of 8 bytes in one owner, not %s of shape %s", wire.Printable(t.DType), Format(t.Shape))
	}
	word := s.Buffer
	word.Offset, word.Size = word.Offset+uint64(s.Offset), 8
	word.Access |= wire.View
	return word, nil
}
