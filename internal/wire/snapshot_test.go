package wire

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	goldenSnapshotVersions = resealed(func(b []byte) []byte {
		return append(b, unhex("00 05 6d6f64656c 0000  01 09 736e617073686f7473 0000")...)
	})
	goldenPinned = unhex(goldenStampHex + goldenStampHex + "0300000000000000 0200000000000000 01 " +
		goldenRangeHex + "0d 01  0400000000000000 0300000000000000 0000000000000000 0000000000000000 00 " + goldenRangeHex)
	goldenHeld = unhex(goldenStampHex + goldenStampHex + "0300000000000000 0200000000000000 00")
)

func TestSnapshotsMatchGolden(t *testing.T) {
	versions := exampleModel(t).Ranks[0].Versions
	require.False(t, versions.HasSnapshots())
	versions.AnnounceSnapshots()
	assert.Equal(t, goldenSnapshotVersions, versions.Append(nil))
	require.NoError(t, versions.Parse(goldenSnapshotVersions))
	assert.True(t, versions.HasSnapshots() && versions.HasModelService())

	stamp := Stamp{5, Mark{4, 1}, 2, true}
	older := []OlderSnapshot{{Stamp{Version: 4, Mark: Mark{Step: 3}}, goldenRange}}
	matches(t, goldenPinned, Pinned{GateState{stamp, stamp, 3, 2, true}, goldenRange, Memory | TCP | Mapped, older}, ParsePinned, (*Pinned).Append)
	matches(t, goldenHeld, Pinned{GateState: GateState{stamp, stamp, 3, 2, false}}, ParsePinned, (*Pinned).Append)
	assert.Equal(t, []Method{30, 31}, []Method{PinMethod, RenewMethod})
}

func TestShortOrEmptySnapshotIsRefused(t *testing.T) {
	for i := range goldenPinned {
		require.ErrorIs(t, errorOf(ParsePinned)(goldenPinned[:i]), ErrProtocol)
	}
	empty := Pinned{GateState: GateState{Inside: true}}
	require.ErrorIs(t, errorOf(ParsePinned)(empty.Append(nil)), ErrProtocol)
}

func FuzzPinned(f *testing.F) { roundTrips(f, ParsePinned, (*Pinned).Append, goldenPinned, goldenHeld) }
