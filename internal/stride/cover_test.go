package stride

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

type region struct {
	shape []int64
	run   int64
	view  View
}

func (r region) bytes() map[int64]int { return counts(addresses(r.shape, r.run, r.view)) }

func footprints(regions []region) (all []Footprint) {
	for _, r := range regions {
		all = append(all, NewFootprint(r.shape, r.run, r.view))
	}
	return all
}

// tiles cuts a region in two again and again, into halves or into odd and even steps. Some are empty.
func tiles(random *rand.Rand, r region, depth int) []region {
	if len(r.shape) == 0 || depth == 0 {
		return []region{r}
	}
	d := random.IntN(len(r.shape))
	a := region{slices.Clone(r.shape), r.run, View{Offset: r.view.Offset, Strides: slices.Clone(r.view.Strides)}}
	b := region{slices.Clone(r.shape), r.run, a.view}
	if random.IntN(4) == 0 {
		a.shape[d] = (r.shape[d] + 1) / 2
		b.view.Offset += r.view.Strides[d]
		a.view.Strides[d] *= 2
	} else {
		a.shape[d] = random.Int64N(r.shape[d] + 1)
		b.view.Offset += a.shape[d] * r.view.Strides[d]
	}
	b.shape[d] -= a.shape[d]
	return append(tiles(random, a, random.IntN(depth)), tiles(random, b, depth-1)...)
}

func TestCoverAndOverlapAgreeWithListingEveryByte(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 0))
	outcomes := map[[2]bool]int{}
	for range 3000 {
		var targets, writes []region
		for range 1 + random.IntN(2) {
			r := region{shape: randomShape(random), run: 1 + random.Int64N(4)}
			if r.view = randomView(random, r.shape, r.run); random.IntN(2) == 0 {
				r.shape = append([]int64{random.Int64N(12)}, r.shape[:min(len(r.shape), 2)]...)
				r.view = Dense(r.shape, r.run+random.Int64N(2))
			}
			r.view.Offset += random.Int64N(400)
			targets, writes = append(targets, tiles(random, r, random.IntN(2))...), append(writes, tiles(random, r, 3)...)
		}
		switch i := random.IntN(len(writes)); random.IntN(4) {
		case 0:
			writes = slices.Delete(writes, i, i+1)
		case 1:
			writes[i].view.Offset += random.Int64N(9) - 4
		}

		written, shared := map[int64]bool{}, false
		for _, w := range writes {
			for address := range w.bytes() {
				shared, written[address] = shared || written[address], true
			}
		}
		var want []int
		for i, target := range targets {
			for address := range target.bytes() {
				if !written[address] {
					want = append(want, i)
					break
				}
			}
		}
		require.Equal(t, want, Uncovered(footprints(targets), footprints(writes)), "%v %v", targets, writes)
		require.Equal(t, shared, Overlapping(footprints(writes)), "%v", writes)
		outcomes[[2]bool{want == nil, shared}]++
	}
	require.Len(t, outcomes, 4)
}

// Neither listing the rows nor comparing every pair would finish.
func TestColumnBlocksOfHugeStackedTensorsAreSettledBySize(t *testing.T) {
	const stacks, layers, rows, blocks, width = 5, 4, 1 << 30, 2000, 24
	var targets, writes []Footprint
	start := int64(1001)
	for stack := range int64(stacks) {
		row := (blocks + stack) * width
		targets = append(targets, Span(start, start+layers*rows*row))
		for range layers {
			for at := start; at < start+row; at += width {
				writes = append(writes, NewFootprint([]int64{rows}, width, View{Offset: at, Strides: []int64{row}}))
			}
			start += rows * row
		}
	}
	require.Empty(t, Uncovered(targets, writes))
	require.False(t, Overlapping(writes))
	middle := len(writes) / 2
	writes[middle] = writes[middle].Shift(1)
	require.Equal(t, []int{2}, Uncovered(targets, writes))
	require.True(t, Overlapping(writes))
}
