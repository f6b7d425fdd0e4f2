package wire

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPathMatchesGoldenAndLeavesItsConnectionAsItWas(t *testing.T) {
	for golden, path := range map[string]Path{
		"01 6a 00 0000": {HasTrafficClass: true, TrafficClass: 106},
		"02 00 03 0000": {HasServiceLevel: true, ServiceLevel: 3},
		"04 00 00 0180": {NeedsGRH: true, PartitionKey: 0x8001},
	} {
		assert.Equal(t, unhex(golden), path.Append(nil))
		both := slices.Concat(goldenConnection, unhex(golden))
		assert.Equal(t, &path, PathAfterConnection(both))
		assert.Nil(t, PathAfterConnection(both[:len(both)-1]))
		connection, err := ParseConnection(both)
		require.NoError(t, err)
		assert.Equal(t, goldenConnection, connection.Append(nil))
	}
	assert.Nil(t, PathAfterConnection(goldenConnection))
}
