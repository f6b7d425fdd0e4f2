package tcp

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

func TestStaggerKeepsEveryByteAndTheLimitOnRanges(t *testing.T) {
	staggered := func(pieces ...transport.Piece) []transport.Piece {
		f := frame{pieces: slices.Clone(pieces)}
		f.stagger()
		return f.pieces
	}
	long, short := transport.Piece{At: 1, Skip: 5, Size: 1 << 20}, transport.Piece{At: 2, Size: 4096}
	assert.Equal(t, []transport.Piece{{At: 1, Skip: 1029, Size: 1<<20 - 1024}, short, {At: 1, Skip: 5, Size: 1024}}, staggered(long, short))
	assert.Equal(t, []transport.Piece{short, long}, staggered(short, long))
	assert.Len(t, staggered(slices.Repeat([]transport.Piece{long}, wire.MaxRanges)...), wire.MaxRanges)
}
