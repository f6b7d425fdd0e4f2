package rdma_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

// A replica always tries its first delta, and later ones only if that was quicker. So these tests count only first ones.

// withDeltas gives a test an owner and two holders. Patches travel by TCP, also beside ibverbs.
func withDeltas(t *testing.T, test func(r *rig, owner *process, holders []*process)) {
	onPlainNetworks(t, func(r *rig) {
		all := r.processes(3, "MONARCH_RDMA_ALLOW_TCP_FALLBACK=true")
		test(r, all[0], all[1:])
	})
}

func requireDelta(t testing.TB, seen Seen, whole int64) {
	t.Helper()
	moved := seen.FromOwners + seen.FromReplicas
	require.Equal(t, whole, moved+seen.SavedByDeltas, "%+v", seen.ReplicaStats)
	require.Less(t, moved, whole/10)
}

func TestDeltasAreExactForEveryItemSize(t *testing.T) {
	withDeltas(t, func(r *rig, owner *process, holders []*process) {
		b := Blueprint{Ranks: 1, Copies: 2}
		for _, dtype := range slices.Sorted(maps.Keys(itemSizes)) {
			b.Tensors = append(b.Tensors, TensorSpec{Key: dtype, DType: dtype, ItemSize: itemSizes[dtype], Shape: []int64{101, 70}})
		}
		for i, dtype := range floats {
			b.Tensors = append(b.Tensors, TensorSpec{Key: dtype, DType: dtype, ItemSize: []int64{8, 4, 2, 2}[i], Shape: []int64{5000}})
		}
		job := train(b, 0, owner)
		engines := followAll(job, holders, form{}, form{transposed: true, private: true})
		pullTogether(0, engines...)
		job.stepTo(1)
		for _, e := range engines {
			requireDelta(r, e.pull(1), job.size())
		}
	})
}

func TestDeltasWorkWithReshardingCastsAndFetchesAndAreRelayed(t *testing.T) {
	withDeltas(t, func(r *rig, owner *process, holders []*process) {
		const all = 2 * layerSize
		for _, c := range []struct {
			form
			whole int64
		}{
			{form{dim: 1, slice: 1, among: 4}, all / 4},
			{form{slice: 1, among: 2, transposed: true}, all / 2},
			{form{dtype: "bfloat16"}, all / 2},
			{form{dtype: "float16", dim: 1, among: 2, transposed: true}, all / 4},
			{form{dtype: "float64"}, all},
		} {
			r.Logf("%+v", c.form)
			for try := 1; ; try++ {
				job := train(layers(2, 3, 2), 0, owner)
				engines := followAll(job, holders, c.form)
				engines[0].fetchAndApply(0) // so its next pull starts from the state, which was not filled directly
				engines[1].pull(0)
				job.stepTo(2)
				first, second := engines[0].pull(2), engines[1].fetchAndApply(2)
				requireDelta(r, first, c.whole)
				requireDelta(r, second, c.whole)
				closeAll(engines)
				if job.drop(); second.FromOwners == 0 {
					break
				}
				require.Less(r, try, tries, "the patches were never relayed")
			}
		}
	})
}

func TestDeltaFromAWrongOrLostBaseStillEndsWithTheRightBytes(t *testing.T) {
	withDeltas(t, func(r *rig, owner *process, holders []*process) {
		const all = 3 * layerSize
		for name, c := range map[string]struct {
			before     func(job *training, e *engine) // it holds version 0
			version    int64
			wholeAgain int64 // how many bytes cannot come as patches
		}{
			"versions that nobody read": {func(job *training, _ *engine) { job.stepTo(1); job.stepTo(2) }, 3, 0},
			"a base that is gone": {func(job *training, _ *engine) {
				other := holders[1].follow(job, form{private: true})
				job.stepTo(1)
				other.pull(1)
			}, 2, all},
			"a change in secret": {func(_ *training, e *engine) { e.do(Order{Kind: "spoil", Array: 1}) }, 1, layerSize},
			"a change":           {func(_ *training, e *engine) { e.do(Order{Kind: "change", Array: 2}) }, 1, layerSize},
			"a move":             {func(_ *training, e *engine) { e.do(Order{Kind: "move"}) }, 1, layerSize},
			"everything new":     {func(*training, *engine) {}, era, all},
		} {
			for _, f := range []form{{}, {transposed: true}} {
				job := train(layers(3, 1, 2), 0, owner)
				e := holders[0].follow(job, f)
				e.pull(0)
				c.before(job, e)
				job.stepTo(c.version)
				seen := map[bool]func(int64) Seen{false: e.pull, true: e.fetchAndApply}[f.transposed](c.version)
				require.InDelta(r, c.wholeAgain+all/50, seen.FromOwners, all/50, name)
				e.close()
				job.drop()
			}
		}
	})
}

// Values that have been rounded again cannot be turned back into those that travel.
func TestReplicaThatRoundsTwiceAsksForNoPatchesAndIsNotBlamed(t *testing.T) {
	withDeltas(t, func(r *rig, owner *process, holders []*process) {
		job := train(layers(2, 1, 2), 0, owner)
		s := job.state(form{dtype: "float16"})
		s.Loads = s.loads(&job.Blueprint)
		for i := range s.Loads {
			s.Loads[i].Part.Via = "bfloat16"
		}
		first, second := holders[0].followAt(job, job.model, s), holders[1].followAt(job, job.model, s)
		whole := map[string]int64{"tcp": layerSize, "ibverbs": 2 * layerSize}[r.route]
		for version := range int64(2) {
			for _, e := range []*engine{first, second} {
				require.Equal(r, rdma.ReplicaStats{FromOwners: whole}, e.pull(version).ReplicaStats, fmt.Sprint("version ", version))
			}
			job.stepTo(version + 1)
		}
	})
}

func TestOwnerThatHasTurnedTCPOffGivesWholeBlocks(t *testing.T) {
	unlessShort(t)
	onRoutesAmong(t, []string{"ibverbs"}, func(r *rig) {
		all := r.processes(2, "MONARCH_RDMA_ALLOW_TCP_FALLBACK=true")
		job := train(layers(1, 1, 2), 0, all[0])
		e := all[1].follow(job, form{})
		e.pull(0)
		job.stepTo(1)
		all[0].call("Set", [2]string{"rdma_allow_tcp_fallback", "false"}, nil)
		require.Equal(r, rdma.ReplicaStats{FromOwners: layerSize}, e.pull(1).ReplicaStats)
	})
}
