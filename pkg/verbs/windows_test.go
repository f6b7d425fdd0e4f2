package verbs

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

func TestOperationsAreCutAtTheWindowsOfBothSides(t *testing.T) {
	h, memory := &Host{window: 16}, make([]byte, 64)
	cut := func(offset uint64, local []byte, b *transport.Backing) (parts [][3]uint64) {
		for _, op := range h.ByWindow([]transport.Op{{Remote: wire.Range{Offset: offset, Size: uint64(len(local))}, Local: local, Backing: b}}) {
			parts = append(parts, [3]uint64{op.Remote.Offset, uint64(transport.AddressOf(op.Local) - transport.AddressOf(memory)), uint64(len(op.Local))})
		}
		return parts
	}
	assert.Equal(t, [][3]uint64{{16, 4, 16}}, cut(16, memory[4:20], nil))
	assert.Equal(t, [][3]uint64{{10, 4, 6}, {16, 10, 16}, {32, 26, 2}}, cut(10, memory[4:28], nil))
	assert.Equal(t, [][3]uint64{{10, 4, 6}, {16, 10, 6}, {22, 16, 10}, {32, 26, 2}}, cut(10, memory[4:28], transport.NewBacking(memory)))
	assert.Len(t, cut(math.MaxUint64-1, memory[:8], nil), 1, "no part of it may wrap round to the buffer's start")
}

func TestOwnerTakesOnlyWindowsThatAreAlignedPowersOfTwo(t *testing.T) {
	assert.True(t, validWindow(6<<20, 2<<20))
	for _, bad := range []span{{0, 4096}, {0, 3 << 20}, {1 << 20, 2 << 20}} {
		assert.False(t, validWindow(bad.offset, bad.size), bad)
	}
}
