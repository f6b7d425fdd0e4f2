package replica

import (
	"math/bits"
	"slices"

	"github.com/zeebo/xxh3"

	"monarch_rdma/internal/chain"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/wire"
)

// Where a block's elements lie. The first two are the replica's stores.
const (
	inState = iota
	inSpare
	inOwner
)

// A piece is what a move takes from one shard. Its dimensions are in the order of the
// owner's memory, and are those of one of its blocks.
type piece struct {
	*move
	rank    int
	buffer  *wire.Handle
	strides [3][]int64
	// An element's bytes in the owner, on its way, and here.
	fromSize, viaSize, toSize int64
	// scattered is set for a store in which its contiguous runs are short.
	scattered [2]bool
}

// A block is the unit that is hashed, patched and shared.
type block struct {
	*piece
	shape    []int64
	elements int64
	offsets  [3]int64
	id       wire.BlockID
}

// size is that of its elements as they travel.
func (b *block) size() int64 { return b.elements * b.viaSize }

func (b *block) view(where int) stride.View {
	return stride.View{Offset: b.offsets[where], Strides: b.strides[where]}
}

// owned names the block to its owner, which has it in that buffer.
func (b *block) owned(buffer *wire.Handle) wire.OwnedBlock {
	return wire.OwnedBlock{
		Buffer: buffer.Range, ItemSize: b.fromSize, From: uint8(b.casts.from), To: uint8(b.casts.via),
		BlockView: wire.BlockView{Offset: b.offsets[inOwner], Shape: b.shape, Strides: b.strides[inOwner]},
	}
}

// cutter cuts moves into blocks. Replicas that take the same elements get the same blocks,
// wherever they put them.
type cutter struct {
	blockSize int64
	named     bool // some rank has snapshots, so blocks need ids
	blocks    []block
	name      []byte
}

func newCutter(view *session.View) *cutter {
	c := &cutter{blockSize: wire.MaxBlockSize}
	c.named = slices.ContainsFunc(view.Ranks, func(r wire.Rank) bool { return r.Versions.HasSnapshots() })
	if c.named {
		var total float64
		for _, key := range view.Merged.Keys {
			t := view.Merged.Tensor(key)
			total += float64(shard.Elements(t.Shape) * t.ItemSize)
		}
		c.blockSize = chain.BlockSize(int64(min(total, wire.MaxTensorSize)))
	}
	return c
}

func (c *cutter) add(m *move, choice shard.Choice) error {
	if c.named || !m.tensor.Placed { // replicas that share have to agree, and plain tensors may differ between ranks
		choice = shard.Choice{}
	}
	parts, err := shard.Parts(&m.tensor.Tensor, m.from, m.views[:], choice)
	for i := range parts {
		part := &parts[i]
		p := &piece{move: m, rank: m.tensor.Sources[part.Shard].Rank, buffer: &m.tensor.Shards[part.Shard].Buffer}
		p.fromSize, p.toSize = m.tensor.ItemSize/m.split, m.itemSize/m.split
		if p.viaSize = p.fromSize; m.casts != (casts{}) {
			p.viaSize = m.casts.via.Size()
		}
		c.addPiece(p, part.Shape, [3]stride.View{part.Local[inState], part.Local[inSpare], part.Remote})
	}
	return err
}

func (c *cutter) addPiece(p *piece, anyOrder []int64, views [3]stride.View) {
	var shape []int64
	var strides [3][]int64
	addDim := func(n int64, steps [3]int64) {
		shape = append(shape, n)
		for where, step := range steps {
			strides[where] = append(strides[where], step)
		}
	}
	for _, d := range slowestFirst(views[inOwner].Strides) {
		if anyOrder[d] > 1 {
			addDim(anyOrder[d], [3]int64{views[0].Strides[d], views[1].Strides[d], views[2].Strides[d]})
		}
	}
	if p.split > 1 || shape == nil {
		addDim(p.split, [3]int64{p.toSize, p.toSize, p.fromSize})
	}

	// A block has some steps along one dimension, and all of those after it. The steps are a
	// power of two, so that the blocks of a slice of a tensor tend to be blocks of the whole.
	along, inner := len(shape)-1, int64(1)
	for ; along > 0 && inner*shape[along]*p.fromSize <= c.blockSize; along-- {
		inner *= shape[along]
	}
	steps := min(int64(1)<<(bits.Len64(uint64(c.blockSize/p.fromSize/inner))-1), shape[along])
	if inner*shape[along]*p.fromSize <= c.blockSize {
		steps = shape[along]
	}
	full := slices.Concat([]int64{steps}, shape[along+1:])
	for where := range strides {
		p.strides[where] = strides[where][along:]
	}
	for where := range p.scattered {
		runs := stride.Plan{Shape: full, Run: p.toSize, Local: stride.View{Strides: p.strides[where]}, Remote: stride.Dense(full, p.toSize)}.Simplify()
		p.scattered[where] = !runs.Direct()
	}

	for outer := range shard.Elements(shape[:along]) {
		for first := int64(0); first < shape[along]; first += steps {
			b := block{piece: p, shape: full}
			if left := shape[along] - first; left < steps {
				b.shape = slices.Concat([]int64{left}, full[1:])
			}
			b.elements = b.shape[0] * inner
			for where := range b.offsets {
				b.offsets[where] = views[where].Offset + first*strides[where][along]
				for d, index := along-1, outer; d >= 0; d, index = d-1, index/shape[d] {
					b.offsets[where] += index % shape[d] * strides[where][d]
				}
			}
			if c.named {
				b.id = c.idOf(&b)
			}
			c.blocks = append(c.blocks, b)
		}
	}
}

// idOf joins the dimensions that are one run in the owner, since a replica may have split them.
func (c *cutter) idOf(b *block) wire.BlockID {
	c.name = appendNumbers(c.name[:0], int64(b.rank), b.offsets[inOwner], b.fromSize)
	if b.casts.via != b.casts.from {
		c.name = append(c.name, byte(b.casts.from), byte(b.casts.via))
	}
	count, step := int64(1), b.fromSize
	for d, n := range slices.Backward(b.shape) {
		if next := b.strides[inOwner][d]; n > 1 && next != count*step {
			c.name, count, step = appendNumbers(c.name, count, step), 1, next
		}
		count *= n
	}
	c.name = appendNumbers(c.name, count, step)
	return xxh3.Hash128(c.name).Bytes()
}
