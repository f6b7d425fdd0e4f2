package rdma_test

import (
	"bytes"
	"hash/crc32"
	"math/rand/v2"
	"slices"

	"monarch_rdma/internal/cast"
	"monarch_rdma/pkg/rdma"
)

// TensorSpec is one tensor of a Blueprint.
type TensorSpec struct {
	Key, DType string
	ItemSize   int64
	Shape      []int64
	// Rank r has the steps from Cuts[r] up to Cuts[r+1] along Dim. With no Cuts, each has all of it.
	Dim        int
	Cuts       []int64
	Transposed bool // in its owner's memory
}

// Blueprint is a model whose bytes follow from its Run and its version.
type Blueprint struct {
	Tensors []TensorSpec
	Ranks   int
	Copies  int // of snapshots, or zero to serve the tensors themselves
	Run     uint64
}

// era is how many versions in a row differ only slightly. Then every byte changes.
const era = 10

func volume(shape []int64) int64 {
	count := int64(1)
	for _, n := range shape {
		count *= n
	}
	return count
}

// values returns a tensor's elements in row-major order.
func (b *Blueprint) values(at int, version int64) []byte {
	t := &b.Tensors[at]
	size, count := t.ItemSize, volume(t.Shape)
	seed := b.Run<<20 + uint64(version/era)<<8 + uint64(at)
	data := pattern(int(size*count), seed)
	for step := uint64(1); step <= uint64(version%era) && count > 0; step++ {
		random := rand.New(rand.NewPCG(seed, step))
		for range 1 + count/200 {
			data[random.Int64N(count)*size+size-1] ^= 1 + byte(random.IntN(255))
		}
	}
	if count >= 2 { // as floats, a zero that changes only its sign, and a NaN that changes only its payload
		zero, nan := data[:size], data[size:2*size]
		clear(zero)
		copy(nan, bytes.Repeat([]byte{0xff}, len(nan)))
		zero[size-1], nan[0] = byte(version%2)<<7, ^byte(version%era)
	}
	return data
}

// size is that of all its tensors.
func (b *Blueprint) size() (size int64) {
	for _, t := range b.Tensors {
		size += volume(t.Shape) * t.ItemSize
	}
	return size
}

// packed returns a layout with no gaps: row-major, or else the reverse.
func packed(shape []int64, itemSize int64, transposed bool) rdma.Layout {
	shape = slices.Clone(shape)
	if !transposed {
		return rdma.NewArray(nil, "", itemSize, shape...).Layout
	}
	slices.Reverse(shape)
	l := packed(shape, itemSize, false)
	slices.Reverse(l.Shape)
	slices.Reverse(l.Strides)
	return l
}

// boxOf returns the offset and strides, in elements, of the box at origin of a row-major tensor.
func boxOf(whole, origin []int64) (offset int64, strides []int64) {
	strides = packed(whole, 1, false).Strides
	for d, at := range origin {
		offset += at * strides[d]
	}
	return offset, strides
}

// scatter copies elements one by one, or a row at a time. The source is counted in elements.
func scatter(dst []byte, to rdma.Layout, src []byte, offset int64, strides []int64) {
	size := to.ItemSize
	var walk func(d int, at, from int64)
	walk = func(d int, at, from int64) {
		switch {
		case d == len(to.Shape):
			copy(dst[at:at+size], src[from*size:])
		case d == len(to.Shape)-1 && to.Strides[d] == size && strides[d] == 1:
			copy(dst[at:at+size*to.Shape[d]], src[from*size:])
		default:
			for i := range to.Shape[d] {
				walk(d+1, at+i*to.Strides[d], from+i*strides[d])
			}
		}
	}
	if volume(to.Shape) > 0 {
		walk(0, to.Offset, offset)
	}
}

// shard returns what one rank holds of a tensor.
func (b *Blueprint) shard(at, rank int, version int64) rdma.Array {
	t := &b.Tensors[at]
	a, shape := rdma.Array{DType: t.DType}, slices.Clone(t.Shape)
	if t.Cuts != nil {
		a.Whole, a.Origin = t.Shape, make([]int64, len(shape))
		a.Origin[t.Dim], shape[t.Dim] = t.Cuts[rank], t.Cuts[rank+1]-t.Cuts[rank]
	}
	a.Layout, a.Data = packed(shape, t.ItemSize, t.Transposed), make([]byte, volume(shape)*t.ItemSize)
	offset, strides := boxOf(t.Shape, a.Origin)
	scatter(a.Data, a.Layout, b.values(at, version), offset, strides)
	return a
}

// ArraySpec is one array of a StateSpec.
type ArraySpec struct {
	Key           string
	Memory        int
	DType         string
	Layout        rdma.Layout
	Whole, Origin []int64
}

// StateSpec is a replica's state, and how it is filled.
type StateSpec struct {
	Sizes            []int64 // of its memories
	Arrays           []ArraySpec
	Loads            []rdma.Load // or nil to match keys
	Partial, Private bool
	Finds            bool // it has a Find
}

// add gives the state an array in memory of its own.
func (s *StateSpec) add(a ArraySpec, size int64) {
	a.Memory = len(s.Sizes)
	s.Sizes, s.Arrays = append(s.Sizes, size), append(s.Arrays, a)
}

// form is how a state differs from its model. The zero value is a plain copy.
type form struct {
	keys           []string // nil for all
	dtype          string
	transposed     bool
	dim            int   // along which it takes
	slice, among   int64 // one of some equal slices, unless among is zero
	private, finds bool
}

func (b *Blueprint) state(f form) (s StateSpec) {
	s.Private, s.Finds = f.private, f.finds
	for _, t := range b.Tensors {
		if f.keys != nil && !slices.Contains(f.keys, t.Key) {
			continue
		}
		a, shape := ArraySpec{Key: t.Key, DType: t.DType}, slices.Clone(t.Shape)
		if f.dtype != "" {
			a.DType, t.ItemSize = f.dtype, cast.Of(f.dtype).Size()
		}
		if f.among > 0 {
			a.Whole, a.Origin = t.Shape, make([]int64, len(shape))
			shape[f.dim] /= f.among
			a.Origin[f.dim] = f.slice * shape[f.dim]
		}
		a.Layout = packed(shape, t.ItemSize, f.transposed)
		s.add(a, volume(shape)*t.ItemSize)
	}
	return s
}

// blank is what a replica's memory holds before anything is written there.
func blank(size int64) []byte { return pattern(int(size), poison) }

func converted(data []byte, from, to string) []byte {
	if from == to {
		return data
	}
	out := make([]byte, int64(len(data))/cast.Of(from).Size()*cast.Of(to).Size())
	cast.Slice(out, cast.Of(to), data, cast.Of(from))
	return out
}

// loads returns the state's, each with its part spelled out.
func (s *StateSpec) loads(b *Blueprint) []rdma.Load {
	loads := slices.Clone(s.Loads)
	for at := 0; at < len(s.Arrays) && s.Loads == nil; at++ {
		if b.find(s.Arrays[at].Key) >= 0 {
			loads = append(loads, rdma.Load{Key: s.Arrays[at].Key, Target: at})
		}
	}
	for i, load := range loads {
		if a := &s.Arrays[load.Target]; load.Part == nil {
			loads[i].Part = &rdma.LoadPart{To: a.Layout, DType: a.DType}
			loads[i].Part.Offset, loads[i].Part.Strides = boxOf(b.Tensors[b.find(load.Key)].Shape, a.Origin)
		}
	}
	return loads
}

func (b *Blueprint) find(key string) int {
	return slices.IndexFunc(b.Tensors, func(t TensorSpec) bool { return t.Key == key })
}

// sums returns the checksum that each memory has at a version. It makes the loads in order, by brute force.
func (s *StateSpec) sums(b *Blueprint, version int64) (sums []uint32) {
	var memories [][]byte
	for _, size := range s.Sizes {
		memories = append(memories, blank(size))
	}
	for _, load := range s.loads(b) {
		if at, p := b.find(load.Key), load.Part; !p.ByCaller {
			data, dtype := b.values(at, version), b.Tensors[at].DType
			if p.Via != "" {
				data, dtype = converted(data, dtype, p.Via), p.Via
			}
			scatter(memories[s.Arrays[load.Target].Memory], p.To, converted(data, dtype, p.DType), p.Offset, p.Strides)
		}
	}
	for _, memory := range memories {
		sums = append(sums, crc32.ChecksumIEEE(memory))
	}
	return sums
}
