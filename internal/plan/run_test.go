package plan

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

func requireProgress(t *testing.T, x *transfer.Transfer, done, total int) {
	t.Helper()
	require.EqualValues(t, []int64{int64(done), int64(total)}, []int64{x.Progress().Done.Load(), x.Progress().Total.Load()})
}

func TestBlocksCanBeBoundToAnyOwners(t *testing.T) {
	rigs := []*rig{newRig(t), newRig(t)}
	blocks := make([]Block, 4)
	for i := range blocks {
		blocks[i] = Block{Index: i, Kind: wire.Read, Memory: make([]byte, 100)}
	}
	for _, owners := range [][]int{{0, 0, 0, 0}, {1, 0, 1, 0}} {
		var batch Batch
		var want [][]byte
		for i, owner := range owners {
			buffer, data := rigs[owner].expose(100, wire.TCP)
			rigs[owner].add(&batch, blocks[i], Source{Buffer: buffer})
			want = append(want, data)
		}
		x := rigs[0].start(&batch, nil)
		require.NoError(t, x.Wait(t.Context()))
		requireProgress(t, x, 400, 400)
		for i := range blocks {
			assert.Equal(t, want[i], blocks[i].Memory)
		}
	}
}

func TestSnapshotLacksLaterBlocks(t *testing.T) {
	r := newRig(t)
	var batch Batch
	early, want := r.addRead(&batch, 0, 10, wire.TCP)
	snapshot := batch.Snapshot()
	late, _ := r.addRead(&batch, 1, 10, wire.TCP)
	require.NoError(t, r.start(&snapshot, nil).Wait(t.Context()))
	assert.Equal(t, want, early)
	assert.Equal(t, make([]byte, 10), late)
}

func TestEveryKindOfBlockEndsOnceAndCountsItsBytes(t *testing.T) {
	r := newRig(t)
	var batch Batch
	r.addRead(&batch, 0, 3<<20, wire.TCP)
	buffer, data := r.expose(1<<16, wire.TCP)
	total := 3 << 20
	for index, l := range map[int]*Layout{
		1: {ItemSize: 1, Shape: []int64{3, 8192}, Strides: []int64{16384, 1}}, // ranges
		2: {ItemSize: 1, Shape: []int64{4096}, Strides: []int64{2}},           // staged
		3: {ItemSize: 1, Shape: []int64{0}, Strides: []int64{1}},
	} {
		local, want := make([]byte, len(data)), make([]byte, len(data))
		for _, at := range offsets(l) {
			want[at] = data[at]
			total++
		}
		r.add(&batch, Block{Index: index, Kind: wire.Read, Memory: local, Layout: l}, Source{buffer, l})
		defer func() { assert.True(t, bytes.Equal(want, local), "block %d", index) }()
	}
	require.Len(t, batch.staged, 1)
	x := r.start(&batch, r.newTracker())
	require.NoError(t, x.Wait(t.Context()))
	assert.Equal(t, map[int]error{0: nil, 1: nil, 2: nil, 3: nil}, r.ended)
	requireProgress(t, x, total, total)
}

// offsets lists where a layout's elements start.
func offsets(l *Layout) []int64 {
	all := []int64{l.Offset}
	for d, steps := range l.Shape {
		var next []int64
		for _, at := range all {
			for i := range steps {
				next = append(next, at+i*l.Strides[d])
			}
		}
		all = next
	}
	return all
}

func TestBlockEndsBeforeTheOthersOfItsJob(t *testing.T) {
	r := newRig(t)
	var batch Batch
	r.addRead(&batch, 0, 100, wire.Memory)
	r.addRead(&batch, 1, 100, wire.Memory)
	x := r.start(&batch, r.newTracker())
	job := r.nextJob()
	r.carry(job, 60, nil)
	require.Empty(t, r.ended)
	r.carry(job, 40, nil)
	require.Equal(t, map[int]error{0: nil}, r.ended)
	requireProgress(t, x, 100, 200)

	r.carry(job, 100, fault.Dropped)
	failure, _ := errors.AsType[fault.Failure](x.Wait(t.Context()))
	assert.Equal(t, fault.Failure{Index: 1, Operation: "read", Owner: r.listener.Owner().String(), Transport: "memory", Err: fault.Dropped}, failure)
	assert.Equal(t, map[int]error{0: nil, 1: fault.Dropped}, r.ended)
}

func TestLostConnectionResumesAtTheFirstGap(t *testing.T) {
	r := newRig(t)
	var batch Batch
	local, remote := r.addRead(&batch, 0, 100, wire.Memory)
	x := r.start(&batch, r.newTracker())
	job := r.nextJob()
	r.carry(job, 30, nil)
	gap := cut(job, 30)
	r.carry(job, 40, nil)
	transport.FailAll(gap, transport.ErrAgain)
	job.Settle(gap)

	job = r.nextJob()
	require.EqualValues(t, 70, job.Size)
	require.Equal(t, 1, job.Retries)
	requireProgress(t, x, 30, 100)
	require.Empty(t, r.ended)
	r.carry(job, 70, nil)
	require.NoError(t, x.Wait(t.Context()))
	assert.Equal(t, remote, local)
	assert.Equal(t, map[int]error{0: nil}, r.ended)
	requireProgress(t, x, 100, 100)
}

func TestWhatARouteCannotCarryGoesByTheNext(t *testing.T) {
	for _, offers := range []wire.Routes{routes, wire.Memory} {
		r := newRig(t)
		var batch Batch
		local, remote := r.addRead(&batch, 0, 100, offers)
		x := r.start(&batch, nil)
		job := r.nextJob()
		r.carry(job, 30, nil)
		r.carry(job, 70, fault.Errorf(fault.Unavailable, "not these pages"))
		if err := x.Wait(t.Context()); offers == wire.Memory {
			assert.ErrorContains(t, err, "memory: not these pages")
			continue
		}
		require.NoError(t, x.Err())
		assert.Equal(t, remote, local)
		assert.Equal(t, routes, x.Progress().Routes())
		assert.EqualValues(t, 70, r.transfers.Stats[wire.TCP].Bytes.Load())
	}
}

func TestAbortedTransferSendsNothing(t *testing.T) {
	r := newRig(t)
	var batch Batch
	r.addRead(&batch, 0, 100, wire.Memory)
	connecting := r.start(&batch, nil)
	r.carry(r.nextJob(), 100, nil)
	require.NoError(t, connecting.Wait(t.Context()))
	local, _ := r.addRead(&batch, 1, 100, wire.TCP)

	x := new(transfer.Transfer)
	require.NoError(t, r.transfers.Begin(x, 2, transfer.NoTimeout))
	x.Abort(fault.Timeout)
	(&Run{Tracker: r.newTracker()}).Start(x, &batch, routes)
	require.Empty(t, r.byHand)
	x.Detach()
	require.ErrorIs(t, x.Wait(t.Context()), fault.Timeout)
	assert.Equal(t, map[int]error{0: fault.Timeout, 1: fault.Timeout}, r.ended)
	assert.Equal(t, make([]byte, 100), local)
}

func TestCancelledBlockEndsOnceItsMemoryIsFreeAndTheOthersGoOn(t *testing.T) {
	r := newRig(t)
	var batch Batch
	r.addRead(&batch, 0, 100, wire.Memory)
	local, remote := r.addRead(&batch, 1, 100, wire.Memory)
	tracker := r.newTracker()
	x := r.start(&batch, tracker)
	job := r.nextJob()
	inFlight := cut(job, 50)
	tracker.Cancel(0)
	require.Empty(t, r.ended)
	job.Settle(inFlight)
	require.Equal(t, map[int]error{0: context.Canceled}, r.ended)

	job = r.nextJob()
	require.Len(t, job.Ops, 1)
	require.Zero(t, job.Retries)
	r.carry(job, 100, nil)
	require.ErrorIs(t, x.Wait(t.Context()), context.Canceled)
	assert.Equal(t, map[int]error{0: context.Canceled, 1: nil}, r.ended)
	assert.Equal(t, remote, local)
}

func TestBlockCanBeCancelledWhileItsRouteConnects(t *testing.T) {
	r, dialling := newRig(t), make(chan struct{})
	r.dialling = func(ctx context.Context) error {
		close(dialling)
		<-ctx.Done()
		return ctx.Err()
	}
	var batch Batch
	r.addRead(&batch, 0, 100, wire.TCP)
	tracker := r.newTracker()
	x := r.start(&batch, tracker)
	<-dialling
	tracker.Cancel(0)
	assert.ErrorIs(t, x.Wait(t.Context()), context.Canceled)
	assert.Equal(t, map[int]error{0: context.Canceled}, r.ended)
}

func TestCancellingAtAnyMomentFailsOnlyThoseBlocks(t *testing.T) {
	const count, size = 8, 200 << 10
	r := newRig(t)
	everyOther := &Layout{ItemSize: 1, Shape: []int64{size / 2}, Strides: []int64{2}}
	var buffers [count]*wire.Handle
	var remote [count][]byte
	for i := range count {
		buffers[i], remote[i] = r.expose(size, wire.TCP)
	}
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		var batch Batch
		var local [count][]byte
		for i := range count {
			local[i] = make([]byte, size)
			if i == 0 { // which is staged, so only its last element is compared
				r.add(&batch, Block{Kind: wire.Read, Memory: local[i], Layout: everyOther}, Source{buffers[i], everyOther})
			} else {
				r.add(&batch, Block{Index: i, Kind: wire.Read, Memory: local[i]}, Source{Buffer: buffers[i]})
			}
		}
		tracker, victims := r.newTracker(), random.Perm(count)
		tracker.Cancel(victims[0])
		x := r.start(&batch, tracker)
		for _, victim := range victims[1:3] {
			x.Poll(time.Duration(random.IntN(500)) * time.Microsecond)
			tracker.Cancel(victim)
		}
		require.ErrorIs(t, x.Wait(t.Context()), context.Canceled)

		require.Len(t, r.ended, count, "seed %d", seed)
		require.True(t, bytes.Equal(make([]byte, size), local[victims[0]]), "seed %d: cancelled before the start", seed)
		for n, i := range victims {
			if n == 0 || n < 3 && r.ended[i] != nil {
				require.ErrorIs(t, r.ended[i], context.Canceled, "seed %d", seed)
				continue
			}
			require.NoError(t, r.ended[i], "seed %d", seed)
			if i == 0 {
				require.Equal(t, remote[i][size-2], local[i][size-2], "seed %d", seed)
			} else {
				require.True(t, bytes.Equal(remote[i], local[i]), "seed %d", seed)
			}
		}
	}
}
