package rdma_test

import (
	"bytes"
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

func TestDroppedMeansRevoked(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		b := r.owner.expose(100, 1)
		r.requireReads(b, pattern(100, 1))
		require.False(r, r.owner.released(b))
		require.NoError(r, r.Drop(r.ctx, b))
		require.True(r, r.owner.released(b))

		dst := make([]byte, 100)
		assert.ErrorIs(r, r.Read(r.ctx, dst, b), rdma.ErrDropped)
		assert.ErrorIs(r, r.Write(r.ctx, b, dst), rdma.ErrDropped)

		// The next buffer takes the same place in the owner's table.
		next := r.owner.expose(100, 2)
		r.requireReads(next, pattern(100, 2))
		assert.ErrorIs(r, r.Read(r.ctx, dst, b), rdma.ErrDropped)
		assert.ErrorIs(r, r.Write(r.ctx, b, dst), rdma.ErrDropped)
		assert.ErrorIs(r, r.Write(r.ctx, b, nil), rdma.ErrDropped)
		assert.NoError(r, r.Drop(r.ctx, b), "a second drop")
		assert.Equal(r, make([]byte, 100), dst)
		assert.True(r, r.owner.holds(b, pattern(100, 1)))
		r.requireReads(next, pattern(100, 2))
	})
}

// A holder remembers how it reached a buffer, and the owner reuses slots, as a device does keys.
func TestOldHandleNeverReachesALaterBufferThatAnotherHolderHasUsed(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		const count, size = 20, 64
		other := startProcess(r, r.route)
		other.call("ReadAll", r.owner.exposeAll(Exposure{Size: size}), new([]uint32))
		old := r.owner.exposeAll(Exposure{Size: size, Count: count})
		for i, b := range old {
			r.requireReads(b, pattern(size, uint64(i)))
		}
		for _, b := range old {
			r.owner.call("Drop", b, nil)
		}
		later := r.owner.exposeAll(Exposure{Size: size, Count: count, Seed: count})
		for _, b := range later {
			other.call("ReadAll", []rdma.Buffer{b}, new([]uint32))
		}
		action := r.NewAction()
		for _, b := range old {
			require.NoError(r, action.Write(b, make([]byte, size)))
		}
		require.ErrorContains(r, action.Run(r.ctx), "20 of 20 operations failed")
		for i, b := range later {
			require.True(r, r.owner.holds(b, pattern(size, uint64(count+i))))
		}
	})
}

// Here the later buffer has the old one's address, size and slot, and often its key on a device.
func TestOldHandleNeverReachesItsMemoryOnceThatIsExposedAgain(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		dst := make([]byte, 64)
		backing := rdma.NewBacking(dst) // so that no other registration takes the key
		defer backing.Release()
		within, tries := rdma.Within(backing), 1
		if r.route == "ibverbs" && !testing.Short() {
			tries = 8 // the two holders have to pick the same NIC, which is left to chance
		}
		for range tries {
			owner, other := startProcess(r, r.route), newManager(r, settingsFor(r.route))
			var old rdma.Buffer
			b := owner.expose(len(dst), 1)
			for range 3 { // the first rounds connect, which takes keys too
				require.NoError(r, r.Read(r.ctx, dst, b, within))
				old = b
				owner.call("ExposeAgain", old, &b)
				require.NoError(r, other.Read(r.ctx, dst, b, within))
			}
			clear(dst)
			require.ErrorIs(r, r.Write(r.ctx, old, dst, within), rdma.ErrDropped)
			require.True(r, owner.holds(b, pattern(len(dst), 1)))
		}
	})
}

func TestDropSucceedsOnceTheOwnerHasExited(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		stranger := startProcess(r, r.route)
		met, unmet := r.owner.expose(8, 1), stranger.expose(8, 1)
		r.owner.kill()
		stranger.kill()
		assert.NoError(r, r.Drop(r.ctx, met))
		assert.NoError(r, r.Drop(r.ctx, unmet))
	})
}

func TestReadRacingADropIsWholeOrFails(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		const size = 12 * mib
		want := pattern(size, 1)
		for round := range 12 {
			b, dst := r.owner.expose(size, 1), make([]byte, size)
			transfer, err := r.StartRead(dst, b, patience)
			require.NoError(r, err)
			time.Sleep(time.Duration(round*round) * 100 * time.Microsecond)
			r.owner.call("Drop", b, nil)
			if err := transfer.Wait(r.ctx); err != nil {
				require.ErrorIs(r, err, rdma.ErrDropped)
			} else {
				require.True(r, bytes.Equal(want, dst))
			}
		}
	})
}

func TestNoWriteLandsAfterADrop(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		const size = 12 * mib
		for round := range 12 {
			b := r.owner.expose(size, 1)
			transfer, err := r.StartWrite(b, pattern(size, 2), patience)
			require.NoError(r, err)
			time.Sleep(time.Duration(round*round) * 50 * time.Microsecond)
			r.owner.call("Drop", b, nil)
			if err := transfer.Wait(r.ctx); err != nil {
				require.ErrorIs(r, err, rdma.ErrDropped)
			}
			require.True(r, r.owner.holds(b, make([]byte, size)))
		}
	})
}

// Here the roles are reversed: this process owns, and the other one holds.
func TestFrozenHolderDelaysOnlyItsOwnBufferAndADeadOneNothing(t *testing.T) {
	onRoutes(t, slices.DeleteFunc(routesAndMapped(), ownerCanInterrupt), func(r *rig) {
		// A freeze may fall between two copies, and then there is nothing to wait for.
		for range 20 {
			holder, released := startProcess(r, r.route), make(chan struct{})
			busy, err := r.Expose(r.offHeap(32*mib), rdma.OnRelease(func(uint64) { close(released) }))
			require.NoError(r, err)
			bystander, err := r.Expose(r.offHeap(8))
			require.NoError(r, err)
			holder.call("ReadAll", []rdma.Buffer{bystander}, new([]uint32))
			holder.call("Hammer", busy, nil)
			time.Sleep(20 * time.Millisecond)
			holder.freeze()
			require.NoError(r, r.dropWithin(patience, bystander))

			if err = r.dropWithin(300*time.Millisecond, busy); err == nil {
				holder.kill()
				continue
			}
			require.ErrorIs(r, err, rdma.ErrTimeout)
			select {
			case <-released:
				r.Fatal("released while a holder had a lease")
			default:
			}
			holder.kill()
			require.NoError(r, r.dropWithin(patience, busy))
			<-released
			return
		}
		r.Fatal("no drop waited for a holder that was frozen in its copy")
	})
}

// ownerCanInterrupt reports whether an owner can end a transfer on this route without its holder.
func ownerCanInterrupt(route string) bool { return route != "memory" && route != "mapped" }

func (r *rig) dropWithin(timeout time.Duration, b rdma.Buffer) error {
	ctx, cancel := context.WithTimeout(r.ctx, timeout)
	defer cancel()
	return r.Drop(ctx, b)
}

func TestFrozenHolderDelaysNoDropWhereTheOwnerCanInterruptIt(t *testing.T) {
	onRoutes(t, slices.DeleteFunc(routes(), func(route string) bool { return !ownerCanInterrupt(route) }), func(r *rig) {
		const size = 32 * mib
		holder := r.owner
		for _, method := range []string{"Hammer", "HammerWrites"} {
			memory := r.offHeap(size)
			b, err := r.Expose(memory)
			require.NoError(r, err)
			holder.call(method, b, nil)
			time.Sleep(20 * time.Millisecond)
			holder.freeze()
			require.NoError(r, r.dropWithin(patience, b), method)

			clear(memory)
			holder.resume()
			time.Sleep(100 * time.Millisecond)
			require.True(r, bytes.Equal(make([]byte, size), memory), "the holder wrote after the drop")
		}
	})
}
