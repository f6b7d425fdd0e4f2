package rdma_test

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

func TestEverySizeMovesWholeBothWays(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		for _, size := range []int{1, 8, 4095, 64 << 10, 64<<10 + 1, 256<<10 + 1, mib, mib + 7, 21*mib + 3} {
			b := r.owner.expose(size, 1)
			r.requireReads(b, pattern(size, 1))
			require.NoError(r, r.Write(r.ctx, b, pattern(size, 2)))
			require.True(r, r.owner.holds(b, pattern(size, 2)), "size %d", size)
		}
	})
}

func TestShortWriteAndLongDestinationTouchOnlyTheStart(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		b := r.owner.expose(100, 1)
		require.NoError(r, r.Write(r.ctx, b, []byte("start")))
		require.NoError(r, r.Write(r.ctx, b, nil))
		dst := pattern(150, 2)
		require.NoError(r, r.Read(r.ctx, dst, b))
		assert.Equal(r, slices.Concat([]byte("start"), pattern(100, 1)[5:], pattern(150, 2)[100:]), dst)

		assert.ErrorIs(r, r.Read(r.ctx, dst[:99], b), rdma.ErrInvalid)
		assert.ErrorIs(r, r.Write(r.ctx, b, dst[:101]), rdma.ErrInvalid)
	})
}

func TestSliceMovesOnlyItsRange(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		b, want := r.owner.expose(1000, 1), pattern(1000, 1)
		outer, err := b.Slice(100, 900)
		require.NoError(r, err)
		inner, err := outer.Slice(10, 15)
		require.NoError(r, err)
		r.requireReads(inner, want[110:115])
		require.NoError(r, r.Write(r.ctx, inner, []byte("inner")))
		copy(want[110:], "inner")
		assert.True(r, r.owner.holds(b, want))

		_, err = outer.Slice(0, 801)
		assert.ErrorIs(r, err, rdma.ErrInvalid)
		assert.ErrorIs(r, r.Drop(r.ctx, inner), rdma.ErrInvalid)
	})
}

func TestOwnerIsAHolderToo(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		data := pattern(mib, 1)
		b, err := r.Expose(data)
		require.NoError(r, err)
		r.requireRoute(b)
		r.requireReads(b, pattern(mib, 1))

		require.NoError(r, r.Read(r.ctx, data, b), "onto itself")
		assert.ErrorContains(r, r.Write(r.ctx, b, data[1:]), "data race")
		r.requireReads(b, pattern(mib, 1))
	})
}

func TestGoroutinesShareOneManager(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		var all sync.WaitGroup
		for worker := range 12 {
			size := []int{16, 40 << 10, 700 << 10}[worker%3]
			b := r.owner.expose(size, 0)
			all.Go(func() {
				for round := range 20 {
					want, got := pattern(size, uint64(worker*100+round)), make([]byte, size)
					assert.NoError(r, r.Write(r.ctx, b, want))
					assert.NoError(r, r.Read(r.ctx, got, b))
					assert.True(r, bytes.Equal(want, got))
				}
			})
		}
		all.Wait()
	})
}

func TestTransferEndsWithNobodyWaiting(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		for _, size := range []int{8, 3 * mib} {
			dst, ended := make([]byte, size), make(chan struct{})
			transfer, err := r.StartRead(dst, r.owner.expose(size, 1), patience)
			require.NoError(r, err)
			transfer.AfterEnd(func() { close(ended) })
			<-ended
			require.NoError(r, transfer.Err())
			assert.True(r, bytes.Equal(pattern(size, 1), dst))
		}
	})
}

func TestOwnerEnforcesKeyBoundsAndAccess(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		b := r.owner.exposeAll(Exposure{Size: 100, Seed: 1, ReadOnly: true})[0]
		dst := make([]byte, 100)
		assert.ErrorIs(r, r.Write(r.ctx, b, dst), rdma.ErrInvalid)
		assert.ErrorIs(r, r.Drop(r.ctx, b), rdma.ErrInvalid)

		promoted := forge(r, b, func(h []byte) { h[accessAt] = 3 })
		assert.ErrorContains(r, r.Write(r.ctx, promoted, dst), "read-only")
		assert.ErrorContains(r, r.Drop(r.ctx, promoted), "read-only")
		r.requireReads(b, pattern(100, 1))
		assert.ErrorIs(r, r.Read(r.ctx, dst, forge(r, b, func(h []byte) { h[keyAt]++ })), rdma.ErrDropped)
		assert.ErrorContains(r, r.Read(r.ctx, dst, forge(r, b, func(h []byte) { h[offsetAt]++ })), "outside the buffer")

		assert.Equal(r, make([]byte, 100), dst)
		r.requireReads(b, pattern(100, 1))
		r.owner.call("Drop", b, nil)
	})
}

func TestHandleNeverPrintsItsKey(t *testing.T) {
	b, err := newManager(t, settingsFor("memory")).Expose(make([]byte, 8))
	require.NoError(t, err)
	for _, verb := range []string{"%v", "%+v", "%#v", "%x", "%d"} {
		assert.Equal(t, "buffer of 8 bytes on "+b.Owner(), fmt.Sprintf(verb, b))
	}
}

func TestMisuseIsAnError(t *testing.T) {
	m := newManager(t, settingsFor("memory"))
	_, err := m.Expose(nil)
	assert.ErrorIs(t, err, rdma.ErrInvalid)
	assert.ErrorIs(t, m.Read(t.Context(), nil, rdma.Buffer{}), rdma.ErrInvalid)
	assert.ErrorIs(t, m.Drop(t.Context(), rdma.Buffer{}), rdma.ErrInvalid)

	b, err := m.Expose(make([]byte, 8))
	require.NoError(t, err)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, m.Read(cancelled, make([]byte, 8), b), context.Canceled)
	require.NoError(t, m.Close(t.Context()))
	assert.ErrorContains(t, m.Read(t.Context(), make([]byte, 8), b), "closed")
}
