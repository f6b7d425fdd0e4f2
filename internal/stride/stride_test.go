package stride

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func randomView(random *rand.Rand, shape []int64, run int64) View {
	v := View{}
	for range shape {
		v.Strides = append(v.Strides, []int64{0, run, 2 * run, 12, 24, 48, -run, -24, random.Int64N(70)}[random.IntN(9)])
	}
	low, _, _ := v.Bounds(shape, run)
	v.Offset = random.Int64N(30) - low
	return v
}

func randomShape(random *rand.Rand) (shape []int64) {
	for range random.IntN(4) {
		shape = append(shape, 1+random.Int64N(5))
	}
	return shape
}

// addresses lists every byte in index order, the slow and obvious way.
func addresses(shape []int64, run int64, v View) (all []int64) {
	if len(shape) == 0 {
		for i := range run {
			all = append(all, v.Offset+i)
		}
		return all
	}
	for i := range shape[0] {
		all = append(all, addresses(shape[1:], run, View{Offset: v.Offset + v.step(0, i), Strides: v.Strides[1:]})...)
	}
	return all
}

func counts(all []int64) map[int64]int {
	seen := map[int64]int{}
	for _, address := range all {
		seen[address]++
	}
	return seen
}

func TestFootprintsAgreeWithListingEveryByte(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 20_000 {
		run, shapes := int64(1)<<random.IntN(3), [][]int64{randomShape(random), randomShape(random)}
		a, b := randomView(random, shapes[0], run), randomView(random, shapes[1], run)
		inA, shared := addresses(shapes[0], run, a), false
		seen := counts(inA)
		for _, address := range addresses(shapes[1], run, b) {
			shared = shared || seen[address] > 0
		}
		f := NewFootprint(shapes[0], run, a)
		require.Equal(t, len(seen) == len(inA), f.Distinct(), "%v %v %v", shapes[0], run, a)
		require.Equal(t, shared, f.Intersects(NewFootprint(shapes[1], run, b)), "%v %v %v %v", shapes, run, a, b)
	}
}

func TestHugeInterleavedFootprintsAreToldApart(t *testing.T) {
	shape, even := []int64{1 << 20, 1 << 12}, View{Strides: []int64{1 << 16, 8}}
	f := NewFootprint(shape, 4, even)
	require.False(t, f.Intersects(f.Shift(4)))
	require.False(t, f.Intersects(f.Shift(1<<15)))
	require.True(t, f.Intersects(f.Shift(1<<15-8)))
}

func TestChunksRunsAndCopiesMoveTheSameBytesAsTheOriginalPlan(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 0))
	for range 5000 {
		shape, run := randomShape(random), 1+random.Int64N(5)
		p := Plan{shape, run, randomView(random, shape, run), randomView(random, shape, run)}
		if !NewFootprint(shape, run, p.Local).Distinct() {
			p.Local = Dense(shape, run)
		}
		if len(shape) > 0 && random.IntN(3) == 0 {
			for _, i := range random.Perm(int(shape[0])) {
				p.Local.Table = append(p.Local.Table, int64(i)*p.Local.Strides[0])
				p.Remote.Table = append(p.Remote.Table, random.Int64N(shape[0])*p.Remote.Strides[0])
			}
		}
		src, want := make([]byte, 1000), make([]byte, 1000)
		for i := range src {
			src[i] = byte(random.Uint32())
		}
		from := addresses(shape, run, p.Remote)
		for i, to := range addresses(shape, run, p.Local) {
			want[to] = src[from[i]]
		}

		simple, byRuns, byChunks := p.Simplify(), make([]byte, 1000), make([]byte, 1000)
		simple.EachRun(func(local, remote, size int64) { copy(byRuns[local:][:size], src[remote:]) })
		require.Equal(t, want, byRuns, "%+v", p)
		if len(simple.Shape) > 0 {
			size := simple.Run * (1 + random.Int64N(9))
			count, chunk := simple.Chunks(size, 2)
			for i := range count {
				b := chunk(i)
				require.LessOrEqual(t, b.Runs()*b.Run, size)
				Copy(b.Shape, b.Run, byChunks, b.Local, src, b.Remote)
			}
			require.Equal(t, want, byChunks, "%+v", p)
		}
	}
}
