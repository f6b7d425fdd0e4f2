package shard

import (
	"fmt"
	"iter"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/wire"
)

// The tests compare the package with a naive model, which visits one element at a time.

const item = 4

// indexes yields every index of a shape, in order.
func indexes(shape []int64) iter.Seq[[]int64] {
	return func(yield func([]int64) bool) {
		for n := range Elements(shape) {
			index := make([]int64, len(shape))
			for d := range slices.Backward(shape) {
				index[d], n = n%shape[d], n/shape[d]
			}
			if !yield(index) {
				return
			}
		}
	}
}

func (l *Layout) at(index []int64) int64 {
	offset := l.Offset
	for d, step := range index {
		if l.Index != nil && d == l.Dim {
			step = l.Index[step]
		}
		offset += step * l.Strides[d]
	}
	return offset
}

func plus(a, b []int64) []int64 {
	sum := slices.Clone(a)
	for d := range b {
		sum[d] += b[d]
	}
	return sum
}

// randomLayout has its dimensions in any order and direction, with gaps.
func randomLayout(random *rand.Rand, shape []int64) (l Layout, size int64) {
	l, size = Layout{ItemSize: item, Shape: shape, Strides: make([]int64, len(shape))}, item
	for _, d := range random.Perm(len(shape)) {
		if l.Strides[d] = size; random.IntN(3) == 0 && shape[d] > 0 {
			l.Strides[d], l.Offset = -size, l.Offset+size*(shape[d]-1)
		}
		size *= max(shape[d], 1) + random.Int64N(2)
	}
	return l, size
}

type address struct {
	buffer wire.BufferID
	offset int64
}

// sample is a tensor, and the addresses of each element's replicas by its index.
type sample struct {
	wire.Tensor
	homes map[string][]address
}

// randomSample is cut unevenly along each dimension, so that some shards are empty.
func randomSample(random *rand.Rand) sample {
	s := sample{wire.Tensor{DType: "int32", ItemSize: item, Shape: []int64{}}, map[string][]address{}}
	var cuts [][]int64
	var grid []int64
	for range random.IntN(4) {
		size := random.Int64N(7)
		along := []int64{0, size}
		for range random.IntN(3) {
			along = append(along, random.Int64N(size+1))
		}
		slices.Sort(along)
		s.Shape, cuts, grid = append(s.Shape, size), append(cuts, along), append(grid, int64(len(along)-1))
	}
	for cell := range indexes(grid) {
		origin, shape := make([]int64, len(cell)), make([]int64, len(cell))
		for d, i := range cell {
			origin[d], shape[d] = cuts[d][i], cuts[d][i+1]-cuts[d][i]
		}
		for range 1 + random.IntN(2) {
			l, size := randomLayout(random, shape)
			buffer := wire.Handle{Range: wire.Range{ID: wire.BufferID(len(s.Shards)), Size: uint64(size)}, Owner: new(wire.Owner)}
			s.Shards = append(s.Shards, wire.Shard{Buffer: buffer, Origin: origin, Shape: shape, Offset: l.Offset, Strides: l.Strides})
			for index := range indexes(shape) {
				name := fmt.Sprint(plus(origin, index))
				s.homes[name] = append(s.homes[name], address{buffer.ID, l.at(index)})
			}
		}
	}
	return s
}

func randomView(t *testing.T, random *rand.Rand, s sample) sample {
	var picks []Pick
	var counts []int64
	for _, size := range s.Shape {
		if random.IntN(6) == 0 {
			picks, counts = append(picks, Pick{Kind: NewAxis}), append(counts, 1)
		}
		p := Pick{Start: random.Int64N(max(size, 1)), Step: []int64{1, 1, 2, 3, -1, -2, math.MaxInt64 / 2}[random.IntN(7)]}
		for at := p.Start; 0 <= at && at < size && random.IntN(12) > 0; at += p.Step {
			p.Count++
		}
		if p.Count == 1 && random.IntN(2) == 0 {
			p.Kind = Index
		}
		picks, counts = append(picks, p), append(counts, p.Count)
	}
	view, err := View(&s.Tensor, picks)
	require.NoError(t, err)
	homes := map[string][]address{}
	for steps := range indexes(counts) {
		var outer, inner []int64
		for i, p := range picks {
			if p.Kind != NewAxis {
				outer = append(outer, p.Start+steps[i]*p.Step)
			}
			if p.Kind != Index {
				inner = append(inner, steps[i])
			}
		}
		homes[fmt.Sprint(inner)] = s.homes[fmt.Sprint(outer)]
	}
	require.Len(t, homes, int(Elements(view.Shape)))
	return sample{view, homes}
}

// requireMoves checks that copies pair each local element with one of its homes, or for a write with all.
func requireMoves(t *testing.T, kind wire.Kind, copies []Copy, want map[int64][]address) {
	require.NotEmpty(t, copies)
	got := map[int64][]address{}
	for _, c := range copies {
		shape := indexed(c.Local.Shape, c.Local.Dim, c.Local.Index)
		require.Equal(t, shape, indexed(c.Remote.Shape, c.Remote.Dim, c.Remote.Index))
		for index := range indexes(shape) {
			got[c.Local.at(index)] = append(got[c.Local.at(index)], address{c.Buffer.ID, c.Remote.at(index)})
		}
	}
	require.Len(t, got, len(want))
	for offset, homes := range want {
		if kind == wire.Write {
			require.ElementsMatch(t, homes, got[offset])
		} else {
			require.Len(t, got[offset], 1)
			require.Contains(t, homes, got[offset][0])
		}
	}
}

func onSamples(t *testing.T, test func(random *rand.Rand, s sample, kind wire.Kind)) {
	for seed := range uint64(3000) {
		random := rand.New(rand.NewPCG(seed, 0))
		s := randomSample(random)
		for range random.IntN(3) {
			s = randomView(t, random, s)
		}
		require.True(t, s.Valid(), "seed %d", seed)
		require.False(t, Overlap(s.Shards), "seed %d", seed)
		test(random, s, []wire.Kind{wire.Read, wire.Write}[seed%2])
	}
}

func TestCopiesOfAnyBoxOfAnyViewMoveEachElementToItsPlace(t *testing.T) {
	onSamples(t, func(random *rand.Rand, s sample, kind wire.Kind) {
		local, shape := Local{DType: s.DType}, slices.Clone(s.Shape)
		if random.IntN(2) == 0 {
			local.Whole, local.Origin = s.Shape, make([]int64, len(shape))
			for d, size := range s.Shape {
				local.Origin[d] = random.Int64N(size/2 + 1)
				shape[d] -= local.Origin[d] + random.Int64N((size-local.Origin[d])/2+1)
			}
		}
		local.Layout, _ = randomLayout(random, shape)
		want := map[int64][]address{}
		for index := range indexes(shape) {
			want[local.Layout.at(index)] = s.homes[fmt.Sprint(plus(index, local.Origin))]
		}
		copies, err := Copies(kind, &s.Tensor, &local, Choice{Seed: random.Uint32()})
		require.NoError(t, err)
		requireMoves(t, kind, copies, want)
	})
}

func TestIndexListsMoveOnlyTheirSteps(t *testing.T) {
	onSamples(t, func(random *rand.Rand, s sample, kind wire.Kind) {
		if len(s.Shape) == 0 {
			return
		}
		dim, shape := random.IntN(len(s.Shape)), slices.Clone(s.Shape)
		lists, size := Indexes{Dim: dim - len(shape)*random.IntN(2)}, shape[dim]
		if random.IntN(3) > 0 {
			lists.Remote = []int64{}
			for range random.Int64N(2*size + 1) {
				lists.Remote = append(lists.Remote, random.Int64N(2*size)-size)
			}
			shape[dim] = int64(len(lists.Remote))
		}
		moved := slices.Clone(shape)
		if random.IntN(2) == 0 {
			shape[dim] += 2
			lists.Local = []int64{}
			for _, step := range random.Perm(int(shape[dim]))[2:] {
				lists.Local = append(lists.Local, int64(step)-shape[dim]*random.Int64N(2))
			}
		}
		local := Local{DType: s.DType}
		local.Layout, _ = randomLayout(random, shape)
		want := map[int64][]address{}
		for index := range indexes(moved) {
			here, there := slices.Clone(index), slices.Clone(index)
			if lists.Local != nil {
				here[dim] = (lists.Local[index[dim]] + shape[dim]) % shape[dim]
			}
			if lists.Remote != nil {
				there[dim] = (lists.Remote[index[dim]] + size) % size
			}
			want[local.Layout.at(here)] = s.homes[fmt.Sprint(there)]
		}
		copies, err := IndexedCopies(kind, &s.Tensor, &local, lists, Choice{})
		require.NoError(t, err)
		requireMoves(t, kind, copies, want)
	})
}

func TestTensorThatLacksAShardIsNeverMovedInPart(t *testing.T) {
	onSamples(t, func(random *rand.Rand, s sample, kind wire.Kind) {
		boxes := Replicas(s.Shards)
		if len(boxes) < 2 {
			return
		}
		gone := BoxName(boxes[random.IntN(len(boxes))][0])
		s.Shards = slices.DeleteFunc(s.Shards, func(one wire.Shard) bool { return BoxName(&one) == gone })
		local := Local{DType: s.DType}
		local.Layout, _ = randomLayout(random, s.Shape)
		_, err := Copies(kind, &s.Tensor, &local, Choice{})
		require.ErrorContains(t, err, "has only")
	})
}

func TestOverlapIsAnElementInTwoDifferentBoxes(t *testing.T) {
	outcomes := map[bool]int{}
	for seed := range uint64(5000) {
		random := rand.New(rand.NewPCG(seed, 0))
		shards, dims := make([]wire.Shard, 1+random.IntN(6)), 1+random.IntN(3)
		boxOf, want := map[string]string{}, false
		for i := range shards {
			s := &shards[i]
			for range dims {
				s.Origin, s.Shape = append(s.Origin, random.Int64N(4)), append(s.Shape, random.Int64N(4))
			}
			for index := range indexes(s.Shape) {
				element, box := fmt.Sprint(plus(s.Origin, index)), fmt.Sprint(s.Origin, s.Shape)
				want = want || boxOf[element] != "" && boxOf[element] != box
				boxOf[element] = box
			}
		}
		require.Equal(t, want, Overlap(shards), "seed %d", seed)
		outcomes[want]++
	}
	assert.Greater(t, min(outcomes[true], outcomes[false]), 500)
}

func vector(t *testing.T, size int64) (Local, wire.Tensor) {
	local := Local{DType: "int32", Layout: Layout{ItemSize: item, Shape: []int64{size}, Strides: []int64{item}}}
	remote, err := local.Exposed(wire.Handle{Range: wire.Range{Size: uint64(size * item)}, Owner: new(wire.Owner)})
	require.NoError(t, err)
	return local, remote
}

func TestMistakesAreRefused(t *testing.T) {
	local, remote := vector(t, 4)
	for _, picks := range [][]Pick{
		{}, {{0, 1, 1, Slice}, {0, 1, 1, Slice}}, {{0, 1, 5, Slice}}, {{4, 1, 1, Index}}, {{-1, 1, 1, Slice}}, {{0, 0, 2, Slice}},
		{{0, 1, 2, Index}}, {{1, -1, 3, Slice}}, {{0, 1, -1, Slice}}, {{3, math.MinInt64, 2, Slice}}, {{0, math.MaxInt64, 3, Slice}},
	} {
		_, err := View(&remote, picks)
		assert.ErrorIs(t, err, fault.Invalid, "%v", picks)
	}
	for want, change := range map[string]func(*Local){
		"dtypes differ":       func(l *Local) { l.DType = "float32" },
		"(5,) here, and (4,)": func(l *Local) { l.Layout.Shape = []int64{5} },
		"as many strides":     func(l *Local) { l.Layout.Strides = nil },
		"does not lie within": func(l *Local) { l.Whole, l.Origin = []int64{4}, []int64{1} },
	} {
		bad := local
		change(&bad)
		_, err := Copies(wire.Read, &remote, &bad, Choice{})
		assert.ErrorContains(t, err, want)
	}
	for _, lists := range []Indexes{{Dim: 1}, {Dim: -2}, {Remote: []int64{0}}, {Remote: []int64{0, 1, 2, 4}}, {Local: []int64{0, 1, 2, -5}}} {
		_, err := IndexedCopies(wire.Read, &remote, &local, lists, Choice{})
		assert.ErrorIs(t, err, fault.Invalid, "%v", lists)
	}
	_, err := local.Exposed(wire.Handle{Range: wire.Range{Size: 15}, Owner: new(wire.Owner)})
	assert.ErrorContains(t, err, "does not fit its 15 bytes")
}

func TestReadersSpreadOverTheNearestReplicas(t *testing.T) {
	local, remote := vector(t, 4)
	remote.Shards = slices.Repeat(remote.Shards, 4)
	for i := range remote.Shards {
		remote.Shards[i].Buffer.Owner = &wire.Owner{PID: uint32(i)}
	}
	chosen := func(near func(*wire.Owner) bool) (pids []uint32) {
		for seed := range uint32(4) {
			copies, err := Copies(wire.Read, &remote, &local, Choice{seed, near})
			require.NoError(t, err)
			pids = append(pids, copies[0].Buffer.Owner.PID)
		}
		return pids
	}
	assert.Equal(t, []uint32{1, 3, 1, 3}, chosen(func(o *wire.Owner) bool { return o.PID%2 == 1 }))
	assert.Equal(t, []uint32{0, 1, 2, 3}, chosen(func(*wire.Owner) bool { return false }))
}

func TestWordIsTheBytesOfOneElementOfEight(t *testing.T) {
	pair := Local{DType: "int64", Layout: Layout{ItemSize: 8, Shape: []int64{2}, Strides: []int64{8}}}
	remote, err := pair.Exposed(wire.Handle{Range: wire.Range{Offset: 32, Size: 16}, Owner: new(wire.Owner)})
	require.NoError(t, err)
	_, err = Word(&remote)
	require.ErrorIs(t, err, fault.Invalid)
	second, err := View(&remote, []Pick{{1, 1, 1, Index}})
	require.NoError(t, err)
	word, err := Word(&second)
	require.NoError(t, err)
	assert.Equal(t, wire.Range{Offset: 40, Size: 8}, word.Range)
}
