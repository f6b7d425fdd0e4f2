package rdma_test

import (
	"bytes"
	"context"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

// These tests look at memory in the microseconds after a transfer has ended. Asking
// another process would take too long, so the owner is a second manager in this one.

func (r *rig) exposeNearby(memory []byte) rdma.Buffer {
	b, err := exposeOn(r.route, newManager(r, settingsFor(r.route)), memory)
	require.NoError(r, err)
	r.requireRoute(b)
	return b
}

// sampleGap is the distance between the bytes that stamp and stamped touch, the last one first.
const sampleGap = 32 << 10

func stamp(memory []byte, with byte) {
	for at := len(memory) - 1; at >= 0; at -= sampleGap {
		memory[at] = with
	}
}

// stamped returns how many of the sampled bytes have that value, and how many there are.
func stamped(memory []byte, with byte) (count, of int) {
	for at := len(memory) - 1; at >= 0; at -= sampleGap {
		if of++; memory[at] == with {
			count++
		}
	}
	return count, of
}

func TestOwnerSeesAWriteTheMomentThatItHasEnded(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		for _, size := range []int{8, 60 << 10, 900 << 10, 6 * mib} {
			memory, src := r.offHeap(size), r.offHeap(size)
			b := r.exposeNearby(memory)
			for round := byte(1); round <= 10; round++ {
				stamp(src, round)
				require.NoError(r, r.Write(r.ctx, b, src))
				landed, all := stamped(memory, round)
				require.Equal(r, all, landed, "of %d bytes", size)
			}
		}
	})
}

func TestCancelledTransferLeavesItsLocalMemoryAloneFromTheMomentThatItEnds(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		const size, moved, reused = 24 * mib, 1, 2
		memory, local := r.offHeap(size), r.offHeap(size)
		b := r.exposeNearby(memory)
		// Without a backing, the end of its registration would stop a device in any case.
		backing := rdma.NewBacking(local)
		defer backing.Release()
		within := rdma.Within(backing)
		for _, write := range []bool{false, true} {
			from, to, start := memory, local, func() (*rdma.Transfer, error) { return r.StartRead(local, b, patience, within) }
			if write {
				from, to, start = local, memory, func() (*rdma.Transfer, error) { return r.StartWrite(b, local, patience, within) }
			}
			// A transfer may be done before it can be cancelled.
			cancelled, enough := 0, 3
			if r.route == "memory" { // where a cancel often falls between two copies
				enough = 8
			}
			for round := 0; cancelled < enough && round < 200; round++ {
				clear(to)
				stamp(from, moved)
				transfer, err := start()
				require.NoError(r, err)
				for landed := 0; landed == 0 && !transfer.Ended(); landed, _ = stamped(to, moved) {
					runtime.Gosched()
				}
				transfer.Cancel()
				err = transfer.Wait(r.ctx)
				stamp(local, reused)
				if err == nil {
					continue
				}
				require.ErrorIs(r, err, context.Canceled)
				cancelled++

				// After a later success, nothing more of a failed write can land.
				require.NoError(r, r.Write(r.ctx, b, nil))
				before := bytes.Clone(memory)
				time.Sleep(20 * time.Millisecond)
				kept, all := stamped(local, reused)
				require.Equal(r, all, kept, "the destination was written after the end")
				leaked, _ := stamped(memory, reused)
				require.Zero(r, leaked, "the source was read after the end")
				require.True(r, bytes.Equal(before, memory), "a failed write landed after a later one")
			}
			require.Positive(r, cancelled)
		}
	})
}
