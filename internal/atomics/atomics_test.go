package atomics

import (
	"encoding/binary"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/route"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/wire"
)

// owner serves one word, and has a client of it.
type owner struct {
	*Client
	server *counter.Server
	word   *wire.Handle
}

// newOwner's client applies atomics itself if inProcess, and otherwise sends them on loopback.
func newOwner(t *testing.T, inProcess bool) owner {
	regions := region.NewTable()
	server := counter.NewServer(regions)
	listener, err := link.Listen(link.Binding{Host: "127.0.0.1"}, map[wire.Service]link.Service{wire.CounterService: server.Service()})
	require.NoError(t, err)
	t.Cleanup(listener.Close)
	word, err := regions.Expose(counter.NewWord(), nil, wire.Writable, wire.TCP, nil)
	require.NoError(t, err)

	table := new(route.Router).NewTable(link.NewPeer(listener.Owner(), false), route.Options{})
	client := NewClient(table, func() link.Paths { return link.TCPPath }, func() *counter.Server {
		return map[bool]*counter.Server{true: server}[inProcess]
	})
	t.Cleanup(client.Close)
	return owner{client, server, &wire.Handle{Range: wire.Range{ID: word.ID, Key: word.Key, Size: counter.WordSize}, Offers: wire.TCP}}
}

func (o owner) add(b *Batch, index int, atomic wire.Atomic) (old func() int64) {
	dst := counter.NewWord()
	b.Add(o.Client, o.word, Op{Atomic: atomic, Index: index, Old: dst})
	return func() int64 { return int64(binary.NativeEndian.Uint64(dst)) }
}

func (o owner) value() int64 {
	value, _ := o.server.Apply(&wire.Atomic{Word: o.word.Range})
	return value
}

func start(t *testing.T, b Batch, abort error) *transfer.Transfer {
	x, registry := new(transfer.Transfer), &transfer.Registry{Trouble: func(*wire.Owner) error { return nil }}
	require.NoError(t, registry.Begin(x, 2, 30*time.Second))
	if abort != nil {
		x.Abort(abort)
	}
	b.Start(x, wire.TCP)
	x.Detach()
	return x
}

func TestEachAtomicIsAppliedOnceAtItsOwner(t *testing.T) {
	for _, count := range []int{1, wire.MaxAtomics + 1, maxInCall + 1} {
		owners := []owner{newOwner(t, true), newOwner(t, false), newOwner(t, false)}
		var batch Batch
		var olds []func() int64
		for i := range count * len(owners) {
			olds = append(olds, owners[i%len(owners)].add(&batch, i, wire.Atomic{Operand: 1}))
		}
		snapshot := batch.Snapshot()
		owners[1].add(&batch, len(olds), wire.Atomic{Operand: 1000})
		for runs := range 2 { // the second finds its streams open
			require.NoError(t, start(t, snapshot, nil).Wait(t.Context()))
			seen := map[[2]int64]bool{}
			for i, old := range olds {
				require.EqualValues(t, runs, old()/int64(count))
				seen[[2]int64{int64(i % len(owners)), old()}] = true
			}
			require.Len(t, seen, len(olds))
		}
		for _, o := range owners {
			assert.EqualValues(t, 2*count, o.value())
		}
	}
}

func TestFailureNamesItsAtomicAndSpoilsNoOther(t *testing.T) {
	for _, inProcess := range []bool{true, false} {
		o := newOwner(t, inProcess)
		wrongKey := *o.word
		wrongKey.Key[0]++
		var batch Batch
		batch.Add(o.Client, &wrongKey, Op{Atomic: wire.Atomic{Swaps: true}, Index: 4, Old: counter.NewWord()})
		o.add(&batch, 5, wire.Atomic{Swaps: true, Operand: 7})
		err, _ := errors.AsType[*fault.TransferError](start(t, batch, nil).Wait(t.Context()))
		require.Len(t, err.Failures, 1)
		assert.Equal(t, 4, err.Failures[0].Index)
		assert.Equal(t, "compare_and_swap", err.Failures[0].Operation)
		assert.EqualValues(t, 7, o.value())
	}
}

func TestAbortedTransferAppliesNothing(t *testing.T) {
	for _, inProcess := range []bool{true, false} {
		o := newOwner(t, inProcess)
		var batch Batch
		o.add(&batch, 0, wire.Atomic{Operand: 1})
		require.NoError(t, start(t, batch, nil).Wait(t.Context()))
		assert.ErrorIs(t, start(t, batch, fault.Timeout).Wait(t.Context()), fault.Timeout)
		assert.EqualValues(t, 1, o.value())
	}
}

func TestReplyIsReadThoughNobodyWaits(t *testing.T) {
	o := newOwner(t, false)
	var batch Batch
	old := o.add(&batch, 0, wire.Atomic{Operand: 1})
	require.NoError(t, start(t, batch, nil).Wait(t.Context()))
	x := start(t, batch, nil)
	require.Eventually(t, x.Ended, 10*time.Second, time.Millisecond)
	assert.NoError(t, x.Err())
	assert.EqualValues(t, 1, old())
}
