package rdma_test

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

func TestActionOfThousandsOnTwoOwnersRunsAgainAndAgain(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		const count, size = 2500, 300
		other := startProcess(r, r.route)
		sources := r.owner.exposeAll(Exposure{Size: size, Count: count})
		sinks := other.exposeAll(Exposure{Size: size, Count: count})
		in, out, action := make([]byte, count*size), make([]byte, size), r.NewAction()
		for i := range count {
			require.NoError(r, action.Read(in[i*size:][:size], sources[i]))
			require.NoError(r, action.Write(sinks[i], out))
		}
		for round := range uint64(3) {
			clear(in)
			copy(out, pattern(size, 9000+round))
			require.NoError(r, action.Run(r.ctx))
			for i := range count {
				require.True(r, bytes.Equal(pattern(size, uint64(i)), in[i*size:][:size]))
			}
			for i := 0; i < count; i += 97 {
				require.True(r, other.holds(sinks[i], out))
			}
		}
	})
}

func TestEmptyActionSucceeds(t *testing.T) {
	assert.NoError(t, newManager(t, settingsFor("memory")).NewAction().Run(t.Context()))
}

func TestRefusedOperationLeavesTheActionAsItWas(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		b, local, action := r.owner.expose(10, 1), make([]byte, 30), r.NewAction()
		require.NoError(r, action.Read(local[:15], b))
		require.ErrorContains(r, action.Read(local[14:24], b), "data race", "a read claims all of its destination")
		require.ErrorContains(r, action.Write(b, local[:5]), "data race")
		require.NoError(r, action.Read(local[15:25], b))
		require.NoError(r, action.Run(r.ctx))
		assert.Equal(r, bytes.Repeat(append(pattern(10, 1), 0, 0, 0, 0, 0), 2), local)
	})
}

func TestFailuresAreListedAndSpoilNothingElse(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		dead := startProcess(r, r.route)
		buffers := append(r.owner.exposeAll(Exposure{Size: 64, Count: 4}), dead.expose(64, 0))
		require.NoError(r, r.Read(r.ctx, make([]byte, 64), buffers[1]))
		r.owner.call("Drop", buffers[1], nil)
		dead.kill()
		local, action := make([]byte, 5*64), r.NewAction()
		for i, b := range buffers {
			require.NoError(r, action.Read(local[i*64:][:64], b))
		}

		batch, ok := errors.AsType[*rdma.TransferError](action.Run(r.ctx))
		require.True(r, ok)
		require.Len(r, batch.Failures, 2)
		assert.Equal(r, rdma.Failure{Index: 1, Operation: "read", Owner: buffers[1].Owner(), Transport: r.transport(), Err: batch.Failures[0].Err}, batch.Failures[0])
		assert.ErrorIs(r, batch.Failures[0], rdma.ErrDropped)
		assert.Equal(r, 4, batch.Failures[1].Index)
		assert.ErrorIs(r, batch.Failures[1], rdma.ErrUnreachable)
		for _, i := range []int{0, 2, 3} {
			assert.Equal(r, pattern(64, uint64(i)), local[i*64:][:64])
		}
	})
}

func TestSecondRunWaitsItsTurn(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		// A first contact stalls on a frozen owner, whatever the route.
		frozen := startProcess(r, r.route)
		marker, stall := r.owner.expose(4, 1), frozen.expose(4, 1)
		frozen.freeze()
		action := r.NewAction()
		require.NoError(r, action.Read(make([]byte, 4), stall))
		first, err := action.Start(patience)
		require.NoError(r, err)
		require.NoError(r, action.Write(marker, []byte("late")))
		impatient, err := action.Start(50 * time.Millisecond)
		require.NoError(r, err)
		third, err := action.Start(patience)
		require.NoError(r, err)

		require.ErrorIs(r, impatient.Wait(r.ctx), rdma.ErrTimeout)
		assert.False(r, third.Poll(100*time.Millisecond))
		assert.True(r, r.owner.holds(marker, pattern(4, 1)))
		frozen.resume()
		require.NoError(r, third.Wait(r.ctx))
		assert.True(r, first.Ended())
		assert.True(r, r.owner.holds(marker, []byte("late")))
	})
}
