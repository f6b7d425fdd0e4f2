package rdma_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/replica"
	"monarch_rdma/internal/wire"
)

func rosterAt(t *testing.T, gate wire.Handle) (wire.Roster, error) {
	peer := link.NewPeer(gate.Owner, false)
	defer peer.Close()
	return replica.List(t.Context(), peer, gate.Range)
}

func checkIn(s modelStream, gate wire.Range, member uint64) wire.Status {
	status, _ := s.call(wire.CheckInMethod, (&wire.CheckIn{Gate: gate, ReplicaState: wire.ReplicaState{Member: member}}).Append(nil))
	return status
}

func TestRosterComesInPagesAndOnlyWithTheKey(t *testing.T) {
	gate := handleOf(t, newNearby(t).owner.Model().Buffers()[0])
	s := dialBlocks(t, gate)
	for member := range uint64(wire.MaxRosterPage + 1) {
		require.Equal(t, wire.OK, checkIn(s, gate.Range, member+1))
	}
	require.Len(t, must(rosterAt(t, gate)), wire.MaxRosterPage+1)

	gate.Key[0]++
	require.Equal(t, wire.Unknown, checkIn(s, gate.Range, 1))
	_, err := rosterAt(t, gate)
	require.ErrorIs(t, err, wire.Unknown.Err())
}

func TestReplicaIsNotCalledDisconnectedWhenItsOwnerTakesTheStreamBack(t *testing.T) {
	owner := startProcess(t, "tcp")
	gate := handleOf(t, train(layers(1, 1, 0), 0, owner).model.Buffers()[0])
	owner.call("LimitDescriptors", uint64(64), nil)
	stays, leaves := dialBlocks(t, gate), dialBlocks(t, gate)
	require.Equal(t, wire.OK, checkIn(stays, gate.Range, 1))
	require.Equal(t, wire.OK, checkIn(leaves, gate.Range, 2))
	require.NoError(t, leaves.Close())
	require.Eventually(t, func() bool { return must(rosterAt(t, gate))[1].Disconnected }, patience, time.Millisecond)
	for range 34 { // above half of the limit
		dialBlocks(t, gate)
	}
	_, err := wire.ReadMessage(stays)
	require.Error(t, err)
	settle()
	require.False(t, must(rosterAt(t, gate))[0].Disconnected)
}

func TestReplicaThatIsStuckMidwayIsListedWithItsProgress(t *testing.T) {
	unlessShort(t)
	job := train(layers(4, 1, 2), 3, startProcess(t, "tcp"))
	gate := handleOf(t, job.model.Buffers()[0])
	startProcess(t, "tcp").stallMidway(job)
	var roster wire.Roster
	require.Eventually(t, func() bool {
		roster = must(rosterAt(t, gate))
		return len(roster) == 1 && roster[0].Done > 0
	}, patience, 10*time.Millisecond)
	state := roster[0]
	require.Equal(t, wire.Filling, state.Phase)
	require.Equal(t, []int64{-1, 3, job.size()}, []int64{state.Version, state.Target, state.Total})
	require.Less(t, state.Done, state.Total)
}
