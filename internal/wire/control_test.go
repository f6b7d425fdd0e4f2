package wire

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var goldenHolders = unhex("02000000 00000000 67120000")

func TestControlFormatsMatchGolden(t *testing.T) {
	assert.Equal(t, []Method{18, 19}, []Method{CancelMethod, HoldersMethod})
	assert.Equal(t, Status(10), TooMany)
	assert.Equal(t, unhex("12 000000 00000000 0300000000000000"), (&Message{Code: uint8(CancelMethod), ID: 3}).Append(nil))

	holders := Holders{Count: 2, PIDs: []uint32{0, 4711}}
	assert.Equal(t, goldenHolders, holders.Append(nil))
	got, err := ParseHolders(goldenHolders)
	require.NoError(t, err)
	assert.Equal(t, holders, got)
	_, err = ParseHolders(goldenHolders[:8])
	assert.ErrorIs(t, err, ErrProtocol)
}

func FuzzHolders(f *testing.F) { roundTrips(f, ParseHolders, (*Holders).Append, goldenHolders) }
