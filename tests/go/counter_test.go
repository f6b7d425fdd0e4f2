package rdma_test

import (
	"context"
	"encoding/binary"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

func word(b []byte) int64 { return int64(binary.NativeEndian.Uint64(b)) }

func (r *rig) fetchAdd(b rdma.Buffer, add int64) int64 {
	old, action := make([]byte, 8), r.NewAction()
	require.NoError(r, action.FetchAdd(b, old, add))
	require.NoError(r, action.Run(r.ctx))
	return word(old)
}

func TestAtomicsFromManyGoroutinesSeeEachValueOnce(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		for _, shared := range []bool{false, true} {
			b := r.owner.exposeAll(Exposure{Size: 8, Shared: shared})[0]
			start, seen := word(pattern(8, 0)), make([]int64, 400)
			var all sync.WaitGroup
			for part := range slices.Chunk(seen, 100) {
				all.Go(func() {
					for i := range part {
						part[i] = r.fetchAdd(b, 1) - start
					}
				})
			}
			all.Wait()
			slices.Sort(seen)
			assert.Len(r, slices.Compact(seen), 400)
			assert.EqualValues(r, 399, seen[399])
		}
	})
}

func TestAtomicIsAppliedOnceWhereverItsConnectionIsCut(t *testing.T) {
	onNetworkRoutes(t, func(r *rig) {
		p, b := newProxy(r, startProcess(r, r.route).expose(8, 1))
		want := r.fetchAdd(b, 0)
		for at := range 25 {
			for _, c := range []cut{{after: at}, {toOwner: true, after: 3 * at}, {toOwner: true, after: 3 * at, linger: make(chan struct{})}} {
				done := p.arm(c)
				require.Equal(r, want, r.fetchAdd(b, 1))
				if want++; c.linger != nil { // the first copy arrives after the second
					close(c.linger)
				}
				<-done
			}
		}
		time.Sleep(20 * time.Millisecond)
		assert.Equal(r, want, r.fetchAdd(b, 0))
	})
}

func TestOwnerRefusesAtomicsThatAHandleOnlyClaimsToAllow(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		readOnly := r.owner.exposeAll(Exposure{Size: 16, ReadOnly: true, Shared: true})[0]
		odd, err := r.owner.exposeAll(Exposure{Size: 16, Shared: true})[0].Slice(4, 16)
		require.NoError(r, err)
		for want, b := range map[string]rdma.Buffer{
			"read-only": forge(r, readOnly, func(h []byte) { h[accessAt] |= 1 }),
			"aligned":   forge(r, odd, func(h []byte) { h[accessAt] |= 4 << 4 }),
		} {
			action := r.NewAction()
			require.NoError(r, action.FetchAdd(b, make([]byte, 8), 1))
			assert.ErrorContains(r, action.Run(r.ctx), want)
			assert.True(r, r.owner.holds(b, pattern(16, 0)))
		}
	})
}

func TestStridedWriteSurvivesCutsAndSignalsOnce(t *testing.T) {
	onNetworkRoutes(t, func(r *rig) {
		const count = 1 << 20
		p, b := newProxy(r, startProcess(r, r.route).expose(8*count, 1))
		signal, err := r.NewSignal()
		require.NoError(r, err)
		dense := rdma.Layout{ItemSize: 4, Shape: []int64{count}, Strides: []int64{4}}
		everyOther := rdma.Layout{ItemSize: 4, Shape: []int64{count}, Strides: []int64{8}, Offset: 4}
		src, got, write, read := make([]byte, 4*count), make([]byte, 4*count), r.NewAction(), r.NewAction()
		require.NoError(r, write.WriteTensor(b, everyOther, src, dense))
		require.NoError(r, write.Signal(signal, 1))
		require.NoError(r, read.ReadTensor(got, dense, b, everyOther))
		for round := range 8 {
			copy(src, pattern(len(src), uint64(round)))
			p.arm(cut{toOwner: round%2 == 0, after: round * round * round * 9})
			require.NoError(r, write.Run(r.ctx))
			require.NoError(r, read.Run(r.ctx))
			require.True(r, slices.Equal(src, got))
			value, err := r.Wait(r.ctx, signal, 0)
			require.NoError(r, err)
			require.EqualValues(r, round+1, value)
		}
	})
}

func TestLayoutsThatLeaveTheirMemoryAreRefused(t *testing.T) {
	m := newManager(t, settingsFor("memory"))
	b, err := m.Expose(make([]byte, 64))
	require.NoError(t, err)
	good := rdma.Layout{ItemSize: 4, Shape: []int64{4}, Strides: []int64{4}}
	for _, bad := range []rdma.Layout{
		{ItemSize: 4, Shape: []int64{4}, Strides: []int64{21}},
		{ItemSize: 4, Shape: []int64{4}, Strides: []int64{-4}, Offset: 8},
		{ItemSize: 4, Shape: []int64{4}, Strides: []int64{1 << 62}},
		{ItemSize: 4, Shape: []int64{4}},
		{ItemSize: 4, Shape: []int64{-4}, Strides: []int64{4}},
		{ItemSize: 4, Shape: []int64{4}, Strides: []int64{4}, Index: []int64{0, 1, 2, -1}},
	} {
		assert.ErrorIs(t, m.NewAction().ReadTensor(make([]byte, 64), good, b, bad), rdma.ErrInvalid, "%v", bad)
		assert.ErrorIs(t, m.NewAction().ReadTensor(make([]byte, 64), bad, b, good), rdma.ErrInvalid, "%v", bad)
	}
}

// Two owners step together, as ranks do that wait for each other inside an update.
func TestReadOfSeveralOwnersSeesOneVersionAndNeverDeadlocksThem(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		var versions []rdma.Buffer
		var ranks sync.WaitGroup
		local, action, barrier := make([]byte, 16), r.NewAction(), make(chan struct{})
		training, stop := context.WithCancel(r.ctx)
		for rank := range 2 {
			m := newManager(r, settingsFor(r.route))
			// Shared memory is outside the race detector's view, which cannot follow a lock through sockets.
			memory, err := rdma.NewShared(8)
			require.NoError(r, err)
			defer memory.Free()
			b, err := m.Expose(memory.Bytes())
			require.NoError(r, err)
			v, err := m.NewVersions()
			require.NoError(r, err)
			require.NoError(r, action.Read(local[8*rank:][:8], b))
			versions = append(versions, v)
			ranks.Go(func() {
				for training.Err() == nil {
					update, err := m.StartUpdate(v, patience)
					if !assert.NoError(r, err) || !assert.NoError(r, update.Ready.Wait(r.ctx)) {
						return
					}
					update.Begin()
					select {
					case barrier <- struct{}{}:
					case <-barrier:
					case <-training.Done():
					}
					binary.NativeEndian.PutUint64(memory.Bytes(), uint64(word(memory.Bytes())+1))
					update.End(true)
				}
			})
		}
		for range 40 {
			version, err := action.ReadVersion(r.ctx, versions...)
			assert.NoError(r, err)
			assert.Equal(r, []int64{version, version}, []int64{word(local), word(local[8:])})
		}
		stop()
		ranks.Wait()
	})
}
