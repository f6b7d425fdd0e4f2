package wire

import (
	"math"
	"slices"

	"monarch_rdma/internal/stride"
)

const tensorMagic = "MRDT"

// MaxTensorSize is the most bytes that a tensor's elements may have. It keeps every
// product of a shape from overflowing.
const MaxTensorSize = 1 << 48

// MaxDType is the longest name of a dtype, which for a structured one lists its fields.
const MaxDType = 64 << 10

// Tensor describes a tensor whose elements lie in the buffers of one or more owners.
type Tensor struct {
	DType    string // a name that torch and numpy share where they can, such as "float32"
	ItemSize int64
	Shape    []int64
	Shards   []Shard // at least one

	Numpy bool // it was exposed as an array, and is read back as one
	// Placed is set if its owner said which part of the whole it holds. Otherwise each
	// owner is only presumed to hold all of it.
	Placed bool
	View   bool // it shares another handle's life, and cannot be dropped
	// Aliased is set in a model's table if another entry may share some of its memory.
	Aliased bool
}

// Shard is a box of a tensor's elements, and where that lies in a buffer, in bytes.
type Shard struct {
	Buffer  Handle
	Origin  []int64
	Shape   []int64
	Offset  int64
	Strides []int64
}

// Empty reports whether the shard has no elements. Then only its Buffer has a meaning.
func (s *Shard) Empty() bool { return slices.Contains(s.Shape, 0) }

// Valid reports whether each shard lies within the tensor, and within its buffer.
func (t *Tensor) Valid() bool {
	size := float64(t.ItemSize)
	for _, n := range t.Shape {
		if n < 0 {
			return false
		}
		size *= float64(max(n, 1))
	}
	if t.ItemSize <= 0 || size > MaxTensorSize || len(t.Shape) > stride.MaxDims || len(t.DType) > MaxDType {
		return false
	}
	for i := range t.Shards {
		if !t.contains(&t.Shards[i]) {
			return false
		}
	}
	return len(t.Shards) > 0
}

func (t *Tensor) contains(s *Shard) bool {
	switch dims := len(s.Shape); {
	case s.Buffer.Owner == nil || s.Buffer.Size == 0 || !s.Buffer.Within(math.MaxInt64):
		return false
	case len(s.Origin) != dims || len(s.Strides) != dims || dims > stride.MaxDims:
		return false
	case s.Empty():
		return true
	case dims != len(t.Shape):
		return false
	}
	for d, n := range s.Shape {
		if n < 0 || s.Origin[d] < 0 || s.Origin[d] > t.Shape[d]-n {
			return false
		}
	}
	view := stride.View{Offset: s.Offset, Strides: s.Strides}
	low, high, ok := view.Bounds(s.Shape, t.ItemSize)
	return ok && low >= 0 && uint64(high) <= s.Buffer.Size
}

// Append encodes the tensor as a handle.
func (t *Tensor) Append(b []byte) []byte {
	return seal(b, tensorMagic, func(e *encoder) { e.tensor(t) })
}

// ParseTensor decodes a tensor's handle, and keeps no reference to b.
func ParseTensor(b []byte) (t Tensor, err error) {
	err = unseal(b, tensorMagic, func(d *decoder) { t = d.tensor() })
	return t, err
}

func (e *encoder) tensor(t *Tensor) {
	e.text(t.DType)
	e.flags(t.Numpy, t.Placed, t.View, t.Aliased)
	e.numbers(t.ItemSize, int64(len(t.Shape)))
	e.numbers(t.Shape...)
	e.numbers(int64(len(t.Shards)))
	for i := range t.Shards {
		s := &t.Shards[i]
		e.buffer(&s.Buffer)
		e.numbers(s.Offset, int64(len(s.Shape)))
		e.numbers(s.Origin...)
		e.numbers(s.Shape...)
		e.numbers(s.Strides...)
	}
}

func (d *decoder) tensor() (t Tensor) {
	t.DType = d.text(MaxDType)
	d.flags(&t.Numpy, &t.Placed, &t.View, &t.Aliased)
	t.ItemSize = d.number()
	t.Shape = d.numbers(d.count(stride.MaxDims))
	for left := d.count(math.MaxInt32); left > 0 && d.err == nil; left-- {
		s := Shard{Buffer: d.buffer(), Offset: d.number()}
		dims := d.count(stride.MaxDims)
		s.Origin, s.Shape, s.Strides = d.numbers(dims), d.numbers(dims), d.numbers(dims)
		t.Shards = append(t.Shards, s)
	}
	d.require(t.Valid())
	return t
}
