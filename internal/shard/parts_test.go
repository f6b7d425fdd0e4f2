package shard

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/wire"
)

func place(v stride.View, index []int64) int64 {
	return (&Layout{Offset: v.Offset, Strides: v.Strides}).at(index)
}

// randomFlat is any view of that many elements: it may step oddly, repeat some, or have none.
func randomFlat(random *rand.Rand, whole []int64) Flat {
	size := Elements(whole)
	f := Flat{Offset: random.Int64N(size) * random.Int64N(2)}
	room, usual := size-1-f.Offset, append([]int64{0, 1, 2}, stride.Dense(whole, 1).Strides...)
	for range random.IntN(4) {
		step, n := usual[random.IntN(len(usual))], random.Int64N(4)
		if random.IntN(3) == 0 {
			step += random.Int64N(8)
		}
		if step > 0 {
			n = 1 + max(random.Int64N(room/step+1), random.Int64N(room/step+1))
			room -= (n - 1) * step
		}
		f.Shape, f.Strides = append(f.Shape, n), append(f.Strides, step)
	}
	return f
}

func TestEveryElementOfAViewIsInExactlyOnePart(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 0))
	for range 1000 {
		s := randomSample(random)
		if Elements(s.Shape) == 0 {
			continue
		}
		var homes [][]address
		for index := range indexes(s.Shape) {
			homes = append(homes, s.homes[fmt.Sprint(index)])
		}
		for range 10 {
			from, choice := randomFlat(random, s.Shape), Choice{Seed: random.Uint32()}
			other, _ := randomLayout(random, from.Shape)
			// The first numbers the view's elements.
			local := []stride.View{stride.Dense(from.Shape, 1), {Offset: other.Offset, Strides: other.Strides}}
			type ends struct {
				remote address
				local  int64
			}
			want, got := map[int64][]ends{}, map[int64][]ends{}
			for index := range indexes(from.Shape) {
				replicas := homes[place(stride.View{Offset: from.Offset, Strides: from.Strides}, index)]
				want[place(local[0], index)] = []ends{{replicas[int(choice.Seed)%len(replicas)], other.at(index)}}
			}
			parts, err := Parts(&s.Tensor, from, local, choice)
			require.NoError(t, err)
			for _, p := range parts {
				require.Positive(t, Elements(p.Shape))
				for index := range indexes(p.Shape) {
					number := place(p.Local[0], index)
					got[number] = append(got[number], ends{address{s.Shards[p.Shard].Buffer.ID, place(p.Remote, index)}, place(p.Local[1], index)})
				}
			}
			require.Equal(t, want, got, "%+v of %v", from, s.Shape)
		}
	}
}

func TestTheWholeTensorIsOnePartForEachShard(t *testing.T) {
	random := rand.New(rand.NewPCG(8, 0))
	for range 500 {
		s := randomSample(random)
		parts, err := Parts(&s.Tensor, Flat{0, s.Shape, stride.Dense(s.Shape, 1).Strides}, nil, Choice{})
		require.NoError(t, err)
		require.Len(t, parts, len(Replicas(s.Shards)))
		for _, p := range parts {
			require.Equal(t, s.Shards[p.Shard].Shape, p.Shape)
		}
	}
}

// byRows is a matrix in shards of that many rows.
func byRows(rows, columns, each int64) *wire.Tensor {
	t := &wire.Tensor{DType: "int32", ItemSize: item, Shape: []int64{rows, columns}}
	for row := int64(0); row < rows; row += each {
		t.Shards = append(t.Shards, wire.Shard{Origin: []int64{row, 0}, Shape: []int64{min(each, rows-row), columns}, Strides: []int64{columns * item, item}})
	}
	return t
}

func TestTheViewsOfLoadersHaveFewLargeParts(t *testing.T) {
	const w = 4096
	for name, c := range map[string]struct {
		from Flat
		want [][]int64
	}{
		"box":       {Flat{10*w + 7, []int64{100, 50}, []int64{w, 1}}, [][]int64{{100, 50}}},
		"transpose": {Flat{0, []int64{w, 1024}, []int64{1, w}}, [][]int64{{w, 600}, {w, 424}}},
		"steps":     {Flat{w, []int64{512, w / 2}, []int64{2 * w, 2}}, [][]int64{{300, w / 2}, {212, w / 2}}},
		"heads":     {Flat{0, []int64{8, 128, w}, []int64{128 * w, w, 1}}, [][]int64{{4, 128, w}, {1, 88, w}, {1, 40, w}, {3, 128, w}}},
		"flat":      {Flat{0, []int64{1024 * w}, []int64{1}}, [][]int64{{600, w}, {424, w}}},
		"unaligned": {Flat{w - 1, []int64{1000*w + 6}, []int64{1}}, [][]int64{{1}, {599, w}, {401, w}, {5}}},
		"blocks":    {Flat{0, []int64{1024 * 32, 128}, []int64{128, 1}}, [][]int64{{600, 32, 128}, {424, 32, 128}}},
		"diagonal":  {Flat{0, []int64{1024}, []int64{w + 1}}, [][]int64{{600}, {424}}},
		"expand":    {Flat{700 * w, []int64{1 << 30, w}, []int64{0, 1}}, [][]int64{{1 << 30, w}}},
		"empty":     {Flat{math.MaxInt64, []int64{0, 5}, []int64{1, 1}}, nil},
	} {
		parts, err := Parts(byRows(1024, w, 600), c.from, nil, Choice{})
		require.NoError(t, err, name)
		var shapes [][]int64
		for _, p := range parts {
			shapes = append(shapes, p.Shape)
		}
		assert.Equal(t, c.want, shapes, name)
	}
}

func TestViewsThatCannotBeCutAreRefused(t *testing.T) {
	const side = 1 << 20
	tensor := byRows(side, side, side/2)
	tensor.Shards = slices.Delete(tensor.Shards, 1, 2)
	for _, c := range []struct {
		from Flat
		want string
	}{
		{Flat{Offset: side * side}, "does not lie within"},
		{Flat{1, []int64{side, side}, []int64{side, 1}}, "does not lie within"},
		{Flat{0, []int64{5}, []int64{1 << 62}}, "does not lie within"},
		{Flat{math.MaxInt64, []int64{2}, []int64{math.MaxInt64}}, "does not lie within"},
		{Flat{0, []int64{1 << 32, 1 << 32}, []int64{0, 0}}, "too many elements"},
		{Flat{9, []int64{2}, []int64{-1}}, "cannot have"},
		{Flat{0, []int64{2}, nil}, "cannot have"},
		{Flat{0, []int64{side}, []int64{side}}, "only 524288 of the 1048576 elements"},
		{Flat{0, []int64{side / 2}, []int64{side - 1}}, ErrScattered.Error()},
	} {
		_, err := Parts(tensor, c.from, nil, Choice{})
		assert.ErrorIs(t, err, fault.Invalid, "%+v", c.from)
		assert.ErrorContains(t, err, c.want, "%+v", c.from)
	}
}

func BenchmarkPartsOf64Shards(b *testing.B) {
	tensor := byRows(4096, 4096, 64)
	from, local := Flat{0, tensor.Shape, []int64{4096, 1}}, []stride.View{stride.Dense(tensor.Shape, item)}
	for b.Loop() {
		if _, err := Parts(tensor, from, local, Choice{}); err != nil {
			b.Fatal(err)
		}
	}
}
