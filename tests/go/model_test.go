package rdma_test

import (
	"bytes"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

func (w Weights) box(seed uint64, row, column, rows, columns int) (box []byte) {
	whole := w.whole(seed)[0].Value.Data
	for r := row; r < row+rows; r++ {
		box = append(box, whole[r*w.Columns+column:][:columns]...)
	}
	return box
}

func (w Weights) boxArray(data []byte, row, column, rows, columns int) state {
	a := bytesArray("w", data, int64(rows), int64(columns))
	a.Value.Whole, a.Value.Origin = []int64{int64(w.Rows), int64(w.Columns)}, []int64{int64(row), int64(column)}
	return state{a}
}

func TestAnyBoxOfAMergedModelIsReadAndWritten(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		j := r.newJob(Weights{Ranks: 4, Rows: 5, Columns: 20_000}) // 2, 2, 1 and 0 rows
		j.requireVersion(0, 0)
		j.step(Training{Seed: 1})
		j.requireVersion(1, 1)
		assert.Positive(r, r.Stats().Bytes[r.transport()])
		for _, b := range [][4]int{{1, 0, 3, 20_000}, {0, 7, 5, 3}, {1, 100, 4, 19_000}, {4, 19_999, 1, 1}, {2, 0, 0, 5}} {
			dst := newGuarded(make([]byte, b[2]*b[3]))
			plan := must(j.session.PlanRead(j.boxArray(dst.inner(), b[0], b[1], b[2], b[3]), rdma.PlanOptions{Partial: true}))
			require.EqualValues(r, 1, must(plan.Run(r.ctx)))
			require.True(r, dst.intact() && bytes.Equal(j.box(1, b[0], b[1], b[2], b[3]), dst.inner()), "%v", b)
		}

		tensor, _ := j.model.Tensor("w")
		slice, dst, gather := must(must(tensor.Slice(0, 1, 5)).Slice(1, 10, 14)), make([]byte, 8), r.NewAction()
		require.NoError(r, gather.ReadArray(rdma.NewArray(dst, "uint8", 1, 2, 4), slice, &rdma.Indexes{Remote: []int64{-1, 0}}))
		require.NoError(r, gather.Run(r.ctx))
		assert.Equal(r, slices.Concat(j.box(1, 4, 10, 1, 4), j.box(1, 1, 10, 1, 4)), dst)

		require.EqualValues(r, 2, must(j.write(2)))
		for _, rank := range j.ranks {
			assert.True(r, rank.hasSeed(2))
		}
		write := must(j.session.PlanWrite(j.boxArray(make([]byte, 9), 1, 7, 3, 3), rdma.PlanOptions{Partial: true}))
		require.EqualValues(r, 3, must(write.Run(r.ctx)))
		require.EqualValues(r, 3, must(j.plan.Run(r.ctx)))
		want := j.whole(2)[0].Value.Data
		for row := 1; row < 4; row++ {
			clear(want[row*j.Columns+7:][:3])
		}
		assert.True(r, bytes.Equal(want, j.local[0].Value.Data))
	})
}

func allocationsOf(f func()) (count, size uint64) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.Mallocs - before.Mallocs, after.TotalAlloc - before.TotalAlloc
}

func TestReaderKeepsOneSessionAndPlansAgainOnlyForANewTable(t *testing.T) {
	onRoutesAmong(t, []string{"tcp"}, func(r *rig) {
		var mu sync.Mutex
		requests := map[wire.Method]int{}
		j := r.newProxiedJob(Weights{Ranks: 1, Rows: 1, Columns: 8, Extra: 500}, func(request wire.Message) bool {
			mu.Lock()
			defer mu.Unlock()
			requests[wire.Method(request.Code)]++
			return true
		})
		for version := range int64(20) {
			j.requireVersion(version, uint64(version))
			j.step(Training{Seed: uint64(version + 1)})
		}
		read := func() { must(j.plan.Run(r.ctx)) }
		j.step(Training{Seed: 21, Moves: true, Extra: j.Extra})
		planning, _ := allocationsOf(read)
		j.step(Training{Seed: 22})
		again, _ := allocationsOf(read)
		assert.Greater(r, planning, uint64(j.Extra))
		assert.Less(r, again, uint64(j.Extra))
		mu.Lock()
		defer mu.Unlock()
		assert.Equal(r, map[wire.Method]int{0: 1, wire.EnterMethod: 22, wire.ExitMethod: 22, wire.FetchMethod: 1}, requests)
	})
}

func TestOldHandlesFollowTensorsThatMove(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		j := r.newJob(twoRanks)
		j.requireVersion(0, 0)
		write := must(j.session.PlanWrite(j.whole(9), rdma.PlanOptions{}))
		old, _ := j.model.Tensor("w")
		direct := r.NewAction()
		require.NoError(r, direct.ReadArray(j.local[0].Value, old, nil))
		require.NoError(r, direct.Run(r.ctx))

		j.step(Training{Seed: 1, Moves: true})
		assert.ErrorIs(r, direct.Run(r.ctx), rdma.ErrDropped)
		j.requireVersion(1, 1)
		r.jobOf(j.Weights, j.ranks...).requireVersion(1, 1)

		j.ranks[0].step(Training{Seed: 2})
		j.ranks[1].step(Training{Seed: 2, Moves: true})
		require.EqualValues(r, 3, must(write.Run(r.ctx)))
		assert.True(r, j.ranks[0].hasSeed(9) && j.ranks[1].hasSeed(9))
		j.requireVersion(3, 9)
	})
}

func TestNewKeysAndOutlinesOfManyPagesAreFollowed(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		j := r.newJob(twoRanks)
		partial := must(j.session.PlanRead(j.local, rdma.PlanOptions{Partial: true}))
		fixed := must(j.session.PlanRead(j.local, rdma.PlanOptions{Partial: true, Fixed: true}))
		write := must(j.session.PlanWrite(j.whole(9), rdma.PlanOptions{}))
		for version, size := range []int{wire.PageSize, 40*wire.PageSize + 1, 0} {
			outline := fmt.Sprintf("%x", pattern(size, 1))[:size]
			j.ranks[0].step(Training{Seed: 1, Outline: outline})
			j.ranks[1].step(Training{Seed: 1, Outline: "{}"})
			read := must(fixed.Start(patience))
			j.requireGives(read, int64(version+1), 1)
			require.True(r, slices.Equal([]string{outline, "{}"}, read.Model().Outlines()))
		}

		j.Extra = 2000
		j.step(Training{Seed: 2, Moves: true, Extra: j.Extra})
		_, err := fixed.Run(r.ctx)
		assert.ErrorIs(r, err, rdma.ErrChanged)
		for _, strict := range []*rdma.ModelPlan{j.plan, write} {
			_, err = strict.Run(r.ctx)
			assert.ErrorContains(r, err, "extra.0: missing here")
		}
		assert.EqualValues(r, 4, must(partial.Run(r.ctx)))

		session := must(r.OpenModel(j.model))
		require.NoError(r, must(session.StartRefresh(patience)).Wait(r.ctx))
		require.Greater(r, len(must(session.Latest().MarshalBinary())), 2*wire.PageSize)
		j.local = j.whole(poison)
		j.plan = must(session.PlanRead(j.local, rdma.PlanOptions{}))
		j.requireVersion(4, 2)
	})
}

func (p *process) buffers() (count int) {
	p.call("CountBuffers", true, &count)
	return count
}

func TestDropThroughAStaleHandleRevokesThePresentTensors(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		before := r.owner.buffers()
		j := r.newJob(twoRanks)
		j.step(Training{Seed: 1, Moves: true})
		j.requireVersion(1, 1)
		present, _ := j.session.Latest().Tensor("w")

		j.ranks[0].step(Training{Fails: true})
		waiting := j.startRead(patience)
		for _, b := range j.model.Buffers() {
			require.NoError(r, r.Drop(r.ctx, b))
		}
		assert.Equal(r, before, r.owner.buffers())
		assert.ErrorIs(r, waiting.Wait(r.ctx), rdma.ErrDropped)
		for _, b := range present.Buffers() {
			assert.ErrorIs(r, r.Read(r.ctx, make([]byte, b.Size()), b), rdma.ErrDropped)
		}
		_, err := j.write(2)
		assert.ErrorIs(r, err, rdma.ErrDropped)
		j.ranks[0].ask(Training{})
		assert.Contains(r, j.ranks[0].tryToBegin(), "dropped")
	})
}

// serveHere makes a model of this process's own memory, under a manager of its own.
func (r *rig) serveHere(arrays state) (*rdma.ModelOwner, []rdma.Named[rdma.Tensor]) {
	m := newManager(r, settingsFor(r.route))
	var tensors []rdma.Named[rdma.Tensor]
	for _, a := range arrays {
		tensors = append(tensors, rdma.Named[rdma.Tensor]{Key: a.Key, Value: exposeTensorOn(r.route, m, a.Value)})
	}
	return must(m.ExposeModel(tensors, rdma.ModelOptions{})), tensors
}

func (r *rig) offHeapCopy(contents []byte) []byte {
	memory := r.offHeap(len(contents))
	copy(memory, contents)
	return memory
}

func TestOverlappingDestinationsEndAsSequentialCopiesWould(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		// The long ones come first, so that they would end last if they all ran at once.
		spans := [][2]int{{0, 3 * mib}, {mib, 3 * mib}, {3*mib - 10, 3 * mib}, {5, 9}, {5, 9}, {0, 6}}
		want := make([]byte, 3*mib)
		var separate state
		for i, span := range spans {
			data := r.offHeapCopy(pattern(span[1]-span[0], uint64(i)))
			separate = append(separate, bytesArray(fmt.Sprint(i), data, int64(len(data))))
			copy(want[span[0]:], data)
		}
		viewsOf := func(memory []byte) (views state) {
			for i, span := range spans {
				views = append(views, bytesArray(fmt.Sprint(i), memory[span[0]:span[1]], int64(span[1]-span[0])))
			}
			return views
		}

		here := r.offHeap(len(want))
		owner, _ := r.serveHere(separate)
		views := viewsOf(here)
		slices.Reverse(views) // the owner's order is the one that counts
		must(must(must(r.OpenModel(owner.Model())).PlanRead(views, rdma.PlanOptions{})).Run(r.ctx))
		assert.True(r, bytes.Equal(want, here), "after a read")

		there := r.offHeap(len(want))
		owner, _ = r.serveHere(viewsOf(there))
		write := must(must(r.OpenModel(owner.Model())).PlanWrite(separate, rdma.PlanOptions{}))
		for range 3 {
			must(write.Run(r.ctx))
			assert.True(r, bytes.Equal(want, there), "after a write")
		}
	})
}

func TestRanksThatDifferWarnOnceAGenerationAndGiveTheFirstRanksBytes(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		const size = 100_000
		// The second rank has the same "same" back to front, which has to hash alike.
		forwards, backwards := bytesArray("same", r.offHeapCopy(pattern(size, 9)), size), bytesArray("same", r.offHeapCopy(pattern(size, 9)), size)
		slices.Reverse(backwards.Value.Data)
		backwards.Value.Layout.Offset, backwards.Value.Layout.Strides[0] = size-1, -1
		first, _ := r.serveHere(state{forwards, bytesArray("drifted", r.offHeapCopy(pattern(size, 1)), size)})
		second, tensors := r.serveHere(state{backwards, bytesArray("drifted", r.offHeapCopy(pattern(size, 2)), size)})
		merged := must(rdma.MergeModels(first.Model(), second.Model()))
		update := func(tensors []rdma.Named[rdma.Tensor]) {
			for _, owner := range []*rdma.ModelOwner{first, second} {
				u := must(owner.StartUpdate(patience))
				require.NoError(r, u.Ready.Wait(r.ctx))
				u.Begin()
				if owner == second {
					require.NoError(r, owner.SetTensors(tensors))
				}
				u.End(true)
			}
		}
		// Each manager picks a replica at random.
		for range 5 {
			local := state{bytesArray("same", make([]byte, size), size), bytesArray("drifted", make([]byte, size), size)}
			plan := must(must(newManager(r, settingsFor(r.route)).OpenModel(merged)).PlanRead(local, rdma.PlanOptions{}))
			warnings := func() string {
				read := must(plan.Start(patience))
				require.NoError(r, read.Wait(r.ctx))
				require.True(r, bytes.Equal(pattern(size, 9), local[0].Value.Data) && bytes.Equal(pattern(size, 1), local[1].Value.Data))
				return strings.Join(read.Warnings(), "")
			}
			text := warnings()
			assert.Contains(r, text, "TensorShard:\n  drifted: rank 1 differs from rank 0")
			assert.NotContains(r, text, "same:")
			update(tensors)
			assert.Empty(r, warnings())
			slices.Reverse(tensors)
			update(tensors)
			assert.Equal(r, text, warnings())
		}
	})
}

func TestTensorsThatDifferWarnWhenReadIntoATiedOne(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		j := r.newJob(Weights{Ranks: 1, Rows: 1, Columns: 1, Extra: 2})
		tied := make([]byte, 8)
		plan := must(j.session.PlanRead(state{bytesArray("extra.0", tied, 8), bytesArray("extra.1", tied, 8)}, rdma.PlanOptions{Partial: true}))
		read := must(plan.Start(patience))
		require.NoError(r, read.Wait(r.ctx))
		assert.Contains(r, strings.Join(read.Warnings(), ""), "extra.0: is tied here to extra.1")
		assert.Equal(r, j.whole(0)[3].Value.Data, tied)
	})
}

func TestNothingGrowsWithReadsOrWritesOfAModel(t *testing.T) {
	onRoutesAmong(t, []string{"memory", "tcp", "ibverbs"}, func(r *rig) {
		j, version, rounds := r.newJob(twoRanks), int64(0), 40
		if testing.Short() {
			rounds = 4
		}
		work := func(rounds int) {
			for range rounds {
				j.step(Training{Seed: 1, Moves: true})
				version = must(j.write(2))
				for range 10 {
					j.requireVersion(version, 2)
				}
			}
		}
		measure := func() []int {
			var here, there int
			require.NoError(r, new(Child).HeapObjects(true, &here))
			r.owner.call("HeapObjects", true, &there)
			return []int{descriptors(r), r.owner.descriptors(), runtime.NumGoroutine(), r.owner.buffers(), here, there}
		}
		work(rounds / 4)
		before := measure()
		work(rounds)
		// Each is less than one for a round, or for objects one for a read.
		allowed := []int{20, 20, 30, 0, 350, 350}
		require.EventuallyWithT(r, func(t *assert.CollectT) {
			for i, now := range measure() {
				assert.LessOrEqual(t, now, before[i]+allowed[i], "measure %d of %v", i, before)
			}
		}, patience/4, 100*time.Millisecond)
	})
}
