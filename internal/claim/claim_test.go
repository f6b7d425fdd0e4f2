package claim

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/stride"
)

func TestClaimsAgreeWithANaiveModel(t *testing.T) {
	type claim struct {
		Span
		writing bool
	}
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		space, longest, writes := 20+random.UintN(4000), 2+random.UintN(60), random.Float64()
		got := NewSet()
		var model []claim
		for range 400 {
			start := uintptr(random.UintN(space))
			c := claim{Span{start, start + uintptr(random.UintN(longest))}, random.Float64() < writes}
			races := func(other claim) bool {
				return (c.writing || other.writing) && max(c.start, other.start) < min(c.end, other.end)
			}
			err := got.Claim(c.Span, c.writing)
			if !slices.ContainsFunc(model, races) {
				require.NoError(t, err, "seed %d", seed)
				model = append(model, c)
				continue
			}
			require.ErrorIs(t, err, fault.Invalid, "seed %d: %v", seed, c)
			named := func(other claim) bool {
				return races(other) && err.Error() == race(c.Span, c.writing, other.Span, other.writing).Error()
			}
			require.True(t, slices.ContainsFunc(model, named) && strings.Contains(err.Error(), "data race"), "seed %d: %v", seed, err)
		}
	}
}

func TestStridedClaimsAgreeWithTheirBytes(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 1))
		got, written := NewSet(), map[int64]bool{} // has each byte that is claimed
		for range 100 {
			start, run, steps, writing := 1+random.Int64N(3000), 1+random.Int64N(3), 1+random.Int64N(8), random.IntN(2) == 0
			var bytes []int64
			for i := range steps * run {
				bytes = append(bytes, start+i/run*16+i%run)
			}
			races := slices.ContainsFunc(bytes, func(at int64) bool {
				wrote, claimed := written[at]
				return claimed && (wrote || writing)
			})
			f := stride.NewFootprint([]int64{steps}, run, stride.View{Offset: start, Strides: []int64{16}})
			require.Equal(t, races, got.ClaimAll([]stride.Footprint{f}, writing) != nil, "seed %d", seed)
			for _, at := range bytes {
				if !races {
					written[at] = writing
				}
			}
		}
	}
}
