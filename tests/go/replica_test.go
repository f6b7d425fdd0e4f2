package rdma_test

import (
	"bytes"
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/cast"
	"monarch_rdma/pkg/rdma"
)

var (
	replicaCases = flag.Int("replica.cases", 0, "how many random cases of loads to try on each route")

	floats    = []string{"float64", "float32", "float16", "bfloat16"}
	itemSizes = map[string]int64{"uint8": 1, "int16": 2, "void24": 3, "int32": 4, "void48": 6, "int64": 8, "void96": 12, "complex128": 16}
)

func oneOf[T any](random *rand.Rand, all ...T) T { return all[random.IntN(len(all))] }

func randomBlueprint(random *rand.Rand) Blueprint {
	b := Blueprint{Ranks: 1 + random.IntN(3), Copies: oneOf(random, 0, 2, 2), Run: random.Uint64N(1000)}
	for i := range 1 + random.IntN(3) {
		t := TensorSpec{Key: fmt.Sprint("t", i), DType: oneOf(random, floats...), Transposed: random.IntN(4) == 0}
		if t.ItemSize = cast.Of(t.DType).Size(); random.IntN(3) == 0 {
			t.DType = oneOf(random, "uint8", "int16", "void24", "int32", "void48", "int64", "void96", "complex128")
			t.ItemSize = itemSizes[t.DType]
		}
		for range random.IntN(4) {
			t.Shape = append(t.Shape, oneOf[int64](random, 0, 1, 2, 2, 3, 3, 4, 5, 5, 6, 7, 8, 9, 12))
		}
		if len(t.Shape) > 0 && i == 0 && random.IntN(3) == 0 { // of several blocks
			t.Shape[random.IntN(len(t.Shape))] *= 1 + min(200_000/t.ItemSize, 40_000)/max(volume(t.Shape), 12)
		}
		if len(t.Shape) > 0 && random.IntN(4) > 0 {
			t.Dim = random.IntN(len(t.Shape))
			t.Cuts = []int64{0, t.Shape[t.Dim]}
			for range b.Ranks - 1 {
				t.Cuts = append(t.Cuts, random.Int64N(t.Shape[t.Dim]+1))
			}
			slices.Sort(t.Cuts)
		}
		b.Tensors = append(b.Tensors, t)
	}
	return b
}

// randomView returns what slicing, permuting, expanding or reshaping a tensor may give.
func randomView(random *rand.Rand, whole []int64) (offset int64, shape, strides []int64) {
	if count := volume(whole); count > 0 && count < 2000 && random.IntN(4) == 0 {
		columns := 1 + random.Int64N(count)
		offset, whole = random.Int64N(count%columns+1), []int64{count / columns, columns}
	}
	_, dense := boxOf(whole, nil)
	for _, d := range random.Perm(len(whole)) {
		first, step := random.Int64N(whole[d]/2+1), oneOf[int64](random, 1, 1, 1, 2, 3)
		offset, strides = offset+first*dense[d], append(strides, step*dense[d])
		shape = append(shape, (whole[d]-first-random.Int64N(whole[d]/4+1)+step-1)/step)
	}
	if random.IntN(8) == 0 {
		at := random.IntN(len(shape) + 1)
		shape, strides = slices.Insert(shape, at, 2), slices.Insert(strides, at, 0)
	}
	return offset, shape, strides
}

// randomLayout returns one in any order and either direction, perhaps with gaps, and the bytes that it spans.
func randomLayout(random *rand.Rand, shape []int64, itemSize int64) (l rdma.Layout, size int64) {
	if random.IntN(3) == 0 {
		return packed(shape, itemSize, false), volume(shape) * itemSize
	}
	l, size = rdma.Layout{ItemSize: itemSize, Shape: shape, Strides: make([]int64, len(shape))}, itemSize
	for _, d := range random.Perm(len(shape)) {
		size += itemSize * oneOf[int64](random, 0, 0, 0, 1)
		if l.Strides[d] = size; random.IntN(6) == 0 {
			l.Offset, l.Strides[d] = l.Offset+size*max(shape[d]-1, 0), -size
		}
		size *= max(shape[d], 1)
	}
	return l, size
}

// addRandomLoad adds an array that one load fills. It may be tied to an earlier one, or overlap it.
func (s *StateSpec) addRandomLoad(random *rand.Rand, t *TensorSpec) {
	a, itemSize := ArraySpec{Key: fmt.Sprint("array", len(s.Arrays)), DType: t.DType}, t.ItemSize
	load, isFloat := rdma.Load{Key: t.Key, Target: len(s.Arrays)}, slices.Contains(floats, t.DType)
	if isFloat && random.IntN(2) == 0 {
		a.DType = oneOf(random, floats...)
		itemSize = cast.Of(a.DType).Size()
	}
	shape := slices.Clone(t.Shape)
	switch roll := random.IntN(5); {
	case roll == 0 && len(shape) > 0:
		a.Whole, a.Origin = t.Shape, make([]int64, len(shape))
		for d, n := range t.Shape {
			a.Origin[d] = random.Int64N(n/2 + 1)
			shape[d] -= a.Origin[d] + random.Int64N(n/2+1)
		}
	case roll > 1:
		load.Part = &rdma.LoadPart{DType: a.DType, ByCaller: random.IntN(12) == 0}
		if load.Part.Offset, shape, load.Part.Strides = randomView(random, t.Shape); isFloat && random.IntN(2) == 0 {
			load.Part.Via = oneOf(random, floats...)
		}
	}
	var size int64
	a.Layout, size = randomLayout(random, shape, itemSize)
	if at := random.IntN(2*len(s.Sizes) + 1); at < len(s.Sizes) && size <= s.Sizes[at] {
		a.Layout.Offset += random.Int64N((s.Sizes[at]-size)/itemSize+1) * itemSize
		a.Memory = at
		s.Arrays = append(s.Arrays, a)
	} else {
		s.add(a, size)
	}
	if load.Part != nil {
		load.Part.To = a.Layout
	}
	if s.Loads = append(s.Loads, load); random.IntN(6) == 0 {
		tied := s.Arrays[load.Target]
		tied.Key, load.Target = tied.Key+".tied", len(s.Arrays)
		s.Arrays, s.Loads = append(s.Arrays, tied), append(s.Loads, load)
	}
}

// randomState also returns the keys that it leaves unread and unwritten.
func randomState(random *rand.Rand, b *Blueprint) (s StateSpec, unread, unwritten []string) {
	for range 1 + random.IntN(4) {
		s.addRandomLoad(random, &b.Tensors[random.IntN(len(b.Tensors))])
	}
	for _, t := range b.Tensors {
		if !slices.ContainsFunc(s.loads(b), func(l rdma.Load) bool { return l.Key == t.Key && !l.Part.ByCaller }) {
			unread = append(unread, t.Key)
		}
	}
	if random.IntN(2) == 0 { // all the bytes of a memory, which the loads may or may not cover
		at := random.IntN(len(s.Sizes))
		written := make([]byte, s.Sizes[at])
		for _, load := range s.loads(b) {
			if to := load.Part.To; s.Arrays[load.Target].Memory == at {
				scatter(written, to, bytes.Repeat([]byte{1}, int(to.ItemSize)), 0, make([]int64, len(to.Shape)))
			}
		}
		s.Arrays = append(s.Arrays, ArraySpec{Key: "bytes", Memory: at, DType: "uint8", Layout: packed(s.Sizes[at:at+1], 1, false)})
		if bytes.Contains(written, []byte{0}) {
			unwritten = []string{"bytes"}
		}
	}
	return s, unread, unwritten
}

// Two replicas have one state, so that on a network the second takes it from the first. A third has another.
func TestReplicasMakeAnyLoadsBitForBit(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		cases := cmp.Or(*replicaCases, map[string]int{"tcp": 30, "memory": 16}[r.route], 8)
		if testing.Short() {
			cases = 2
		}
		holders := r.processes(2)
		for i := range uint64(cases) {
			seed := uint64(r.route[0])<<32 + uint64(len(r.route))<<24 + i
			random := rand.New(rand.NewPCG(seed, 0))
			b := randomBlueprint(random)
			job := train(b, 0, r.owner, holders[1])
			var engines []*engine
			for _, states := range [][]*process{holders, holders[:1]} {
				s, unread, unwritten := randomState(random, &b)
				if s.Partial = unwritten != nil; s.Partial {
					_, complaint := r.owner.tryToFollow(job, job.model, StateSpec{Sizes: s.Sizes, Arrays: s.Arrays, Loads: s.Loads})
					require.Contains(r, complaint, "bytes: ", "case %d: a gap is refused", i)
				}
				for _, p := range states {
					e := p.followAt(job, job.model, s)
					seen := e.do(Order{Kind: "look"})
					require.Equal(r, [][]string{unread, unwritten}, [][]string{seen.Unread, seen.Unwritten}, "case %d", i)
					engines = append(engines, e)
				}
			}
			func() {
				defer func() {
					if r.Failed() {
						r.Logf("case %d: %+v", i, b)
					}
				}()
				exerciseAtRandom(random, job, engines)
			}()
			job.drop()
		}
	})
}

func exerciseAtRandom(random *rand.Rand, job *training, engines []*engine) {
	for _, version := range []int64{0, 1, oneOf[int64](random, 3, era)} {
		if version > 0 {
			job.publish(Publication{Version: version, Moves: random.IntN(4) == 0})
		}
		for _, e := range engines {
			bring := oneOf(random, e.pull, e.fetchAndApply)
			if bring(version); random.IntN(3) == 0 {
				e.do(Order{Kind: oneOf(random, "change", "move"), Array: random.IntN(len(e.Arrays))})
				if random.IntN(2) == 0 {
					oneOf(random, e.pull, e.fetchAndApply)(version)
				}
			}
		}
	}
	for _, e := range engines {
		e.close()
	}
}
