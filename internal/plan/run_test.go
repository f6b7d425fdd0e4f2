package plan

import (
	"bytes"
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

func requireProgress(t *testing.T, x *transfer.Transfer, done, total int) {
	t.Helper()
	gotDone, gotTotal := x.Progress().Bytes()
	require.Equal(t, []int64{int64(done), int64(total)}, []int64{gotDone, gotTotal})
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
		x := rigs[0].start(&batch)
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
	require.NoError(t, r.start(&snapshot).Wait(t.Context()))
	assert.Equal(t, want, early)
	assert.Equal(t, make([]byte, 10), late)
}

func TestEveryKindOfBlockCountsItsBytes(t *testing.T) {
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
	x := r.start(&batch)
	require.NoError(t, x.Wait(t.Context()))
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

func TestFailureNamesOnlyItsBlock(t *testing.T) {
	r := newRig(t)
	var batch Batch
	r.addRead(&batch, 0, 100, wire.Memory)
	r.addRead(&batch, 1, 100, wire.Memory)
	x := r.start(&batch)
	job := r.nextJob()
	r.carry(job, 60, nil)
	r.carry(job, 40, nil)
	requireProgress(t, x, 100, 200)

	r.carry(job, 100, fault.Dropped)
	failure, _ := errors.AsType[fault.Failure](x.Wait(t.Context()))
	assert.Equal(t, fault.Failure{Index: 1, Operation: "read", Owner: r.listener.Owner().String(), Transport: "memory", Err: fault.Dropped}, failure)
}

func TestLostConnectionResumesAtTheFirstGap(t *testing.T) {
	r := newRig(t)
	var batch Batch
	local, remote := r.addRead(&batch, 0, 100, wire.Memory)
	x := r.start(&batch)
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
	r.carry(job, 70, nil)
	require.NoError(t, x.Wait(t.Context()))
	assert.Equal(t, remote, local)
	requireProgress(t, x, 100, 100)
}

func TestWhatARouteCannotCarryGoesByTheNext(t *testing.T) {
	for _, offers := range []wire.Routes{routes, wire.Memory} {
		r := newRig(t)
		var batch Batch
		local, remote := r.addRead(&batch, 0, 100, offers)
		x := r.start(&batch)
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
	connecting := r.start(&batch)
	r.carry(r.nextJob(), 100, nil)
	require.NoError(t, connecting.Wait(t.Context()))
	local, _ := r.addRead(&batch, 1, 100, wire.TCP)

	x := new(transfer.Transfer)
	require.NoError(t, r.transfers.Begin(x, 2, transfer.NoTimeout))
	x.Abort(fault.Timeout)
	new(Run).Start(x, &batch, routes)
	require.Empty(t, r.byHand)
	x.Detach()
	require.ErrorIs(t, x.Wait(t.Context()), fault.Timeout)
	assert.Equal(t, make([]byte, 100), local)
}

func TestCancelledTransferEndsOnlyOnceItsMemoryIsFree(t *testing.T) {
	r := newRig(t)
	var batch Batch
	r.addRead(&batch, 0, 100, wire.Memory)
	x := r.start(&batch)
	job := r.nextJob()
	r.carry(job, 30, nil)
	inFlight := cut(job, 50)
	x.Cancel()
	require.False(t, x.Ended())
	job.Settle(inFlight)
	require.ErrorIs(t, x.Err(), context.Canceled)
	assert.ErrorContains(t, x.Err(), "over memory: cancelled at 30 of 100 bytes")
	requireProgress(t, x, 80, 100)
}

func TestTransferCanBeCancelledWhileItsRouteConnects(t *testing.T) {
	r, dialling := newRig(t), make(chan struct{})
	r.dialling = func(ctx context.Context) error {
		close(dialling)
		<-ctx.Done()
		return ctx.Err()
	}
	var batch Batch
	r.addRead(&batch, 0, 100, wire.TCP)
	x := r.start(&batch)
	<-dialling
	x.Cancel()
	assert.ErrorIs(t, x.Wait(t.Context()), fault.Cancelled)
}
