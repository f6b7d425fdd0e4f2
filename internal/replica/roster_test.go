package replica

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
)

var epoch = time.Unix(1e9, 0)

func checkInOf(member uint64, serial int64, phase wire.Phase) *wire.CheckIn {
	return &wire.CheckIn{Serial: serial, ReplicaState: wire.ReplicaState{Member: member, Phase: phase}}
}

func TestRosterKeepsTheLatestCheckInUntilTheReplicaCloses(t *testing.T) {
	var r roster
	stream := new(streamEnd)
	r.note(epoch, checkInOf(5, 2, wire.Idle), stream)
	r.note(epoch, checkInOf(5, 1, wire.Filling), stream)
	want := wire.Roster{{ReplicaState: wire.ReplicaState{Member: 5, Phase: wire.Idle}, AgeMillis: time.Hour.Milliseconds()}}
	require.Equal(t, want, r.page(epoch.Add(time.Hour), 0))
	r.note(epoch, checkInOf(5, 3, wire.Closed), stream)
	require.Empty(t, r.page(epoch, 0))
}

func TestRosterListsADisconnectedReplicaForAWhile(t *testing.T) {
	var r roster
	stream := new(streamEnd)
	r.note(epoch, checkInOf(5, 1, wire.Idle), stream)
	r.note(epoch, checkInOf(6, 1, wire.Idle), stream)
	stream.Store(&epoch)
	r.note(epoch, checkInOf(6, 2, wire.Idle), new(streamEnd))
	page := r.page(epoch.Add(keepDisconnected), 0)
	require.Equal(t, []bool{true, false}, []bool{page[0].Disconnected, page[1].Disconnected})
	page = r.page(epoch.Add(2*keepDisconnected), 0)
	require.Len(t, page, 1)
	require.EqualValues(t, 6, page[0].Member)
}

func TestFullRosterForgetsTheLongestSilent(t *testing.T) {
	var r roster
	stream := new(streamEnd)
	for i := range uint64(maxRoster) {
		r.note(epoch.Add(time.Duration(i)), checkInOf(i+1, 1, wire.Idle), stream)
	}
	later := epoch.Add(time.Minute)
	r.note(later, checkInOf(1, 2, wire.Idle), stream)
	r.note(later, checkInOf(maxRoster+1, 1, wire.Idle), stream)
	require.Len(t, r.entries, maxRoster)
	page := r.page(later, 0)
	require.Len(t, page, wire.MaxRosterPage)
	require.Equal(t, []uint64{1, 3}, []uint64{page[0].Member, page[1].Member})
	require.Len(t, r.page(later, maxRoster), 1)
}
