package plan

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/wire"
)

func bytesAt(offset, count, stride int64, index ...int64) *Layout {
	return &Layout{Offset: offset, ItemSize: 1, Shape: []int64{count}, Strides: []int64{stride}, Index: index}
}

func buffer(size uint64, access wire.Access) *wire.Handle {
	return &wire.Handle{Range: wire.Range{Size: size}, Owner: new(wire.Owner), Access: access}
}

func TestBindRefusesWhatCannotWork(t *testing.T) {
	eight := buffer(8, wire.Writable)
	for want, c := range map[string]struct {
		kind   wire.Kind
		layout *Layout
		source Source
	}{
		"zero value":             {wire.Read, nil, Source{Buffer: new(wire.Handle)}},
		"read-only":              {wire.Write, nil, Source{Buffer: buffer(8, 0)}},
		"too small":              {wire.Read, nil, Source{Buffer: buffer(9, 0)}},
		"too large":              {wire.Write, nil, Source{Buffer: buffer(7, wire.Writable)}},
		"malformed":              {wire.Read, bytesAt(0, -1, 1), Source{eight, bytesAt(0, -1, 1)}},
		"local layout reaches":   {wire.Read, bytesAt(0, 5, 2), Source{eight, bytesAt(0, 5, 1)}},
		"remote layout reaches":  {wire.Read, bytesAt(0, 4, 1), Source{eight, bytesAt(2, 4, -1)}},
		"shapes differ":          {wire.Read, bytesAt(0, 4, 1), Source{eight, bytesAt(0, 5, 1)}},
		"share memory":           {wire.Write, bytesAt(0, 4, 1), Source{eight, bytesAt(0, 4, 0)}},
		"index 4 is out of":      {wire.Read, bytesAt(0, 1, 1), Source{eight, bytesAt(0, 4, 1, 4)}},
		"index has 3 twice":      {wire.Read, bytesAt(0, 4, 1, 3, 3), Source{eight, bytesAt(0, 2, 1)}},
		"index has 100000 twice": {wire.Write, bytesAt(0, 2, 1), Source{buffer(1<<20, wire.Writable), bytesAt(0, 1<<20, 1, 100000, 100000)}},
	} {
		err := new(Bound).Bind(&Block{Kind: c.kind, Memory: make([]byte, 8), Layout: c.layout}, c.source)
		assert.ErrorIs(t, err, fault.Invalid, want)
		assert.ErrorContains(t, err, want)
	}
}

func TestCopyWithinOneBufferIsRefusedOnlyIfItWouldRace(t *testing.T) {
	own := make([]byte, 16)
	for name, c := range map[string]struct {
		memory        []byte
		local, remote *Layout
		size          uint64
		races         bool
	}{
		"onto itself":          {own[:8], nil, nil, 8, false},
		"beside itself":        {own[8:], nil, nil, 8, false},
		"shifted":              {own[4:12], nil, nil, 8, true},
		"elements onto theirs": {own, bytesAt(0, 4, 2), bytesAt(0, 4, 2), 16, false},
		"interleaved":          {own, bytesAt(1, 4, 2), bytesAt(0, 4, 2), 16, false},
		"elements shifted":     {own, bytesAt(2, 4, 2), bytesAt(0, 4, 2), 16, true},
	} {
		var b Bound
		require.NoError(t, b.Bind(&Block{Kind: wire.Read, Memory: c.memory, Layout: c.local}, Source{buffer(c.size, 0), c.remote}), name)
		assert.Equal(t, c.races, b.CheckOverlap(own) != nil, name)
	}
}
