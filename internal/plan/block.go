// Package plan is the one way to start moving bytes.
//
// A plan is a list of [Block]s, which describe local memory and name no owner. Any of them
// can be bound to any [Source] and put in a [Batch], and the same blocks again to others. A
// [Run] starts a batch within a transfer: it finds routes, resumes what a lost connection has
// left undone, and counts bytes.
//
// The one shortcut is [Owner.Try], which makes a small copy on this host without a transfer.
package plan

import (
	"slices"

	"monarch_rdma/internal/claim"
	"monarch_rdma/internal/stage"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Block is local memory that is filled from a source, or written to one.
type Block struct {
	Index   int // names it in failures, so it is unique within a transfer
	Kind    wire.Kind
	Memory  []byte
	Backing *transport.Backing // the allocation that Memory lies in, if that is known
	// Layout is where its elements lie in Memory. If it is nil, the block is plain bytes: a
	// read fills the start of Memory with the whole buffer, and a write the start of the buffer.
	Layout *Layout
}

// Source is the remote side of a block, for a write as well as for a read.
type Source struct {
	Buffer *wire.Handle
	Layout *Layout // nil if and only if the block's is
}

// Bound is a block with a source, which has passed the checks that need no owner.
type Bound struct {
	op      transport.Op // for a tensor, all the memory that it lies in on both sides
	kind    wire.Kind
	offers  wire.Routes
	gpu     wire.GPU       // the source's
	strides *stride.Plan   // nil unless it is a tensor with elements
	ranges  []transport.Op // a tensor's contiguous runs, or nil if they are so short that it is staged
}

// ErrZeroBuffer is the error for a handle that names no buffer.
var ErrZeroBuffer = invalid("the Buffer is a zero value")

// Bind makes a zero Bound the block with that source. It keeps neither of them.
func (b *Bound) Bind(block *Block, source Source) error {
	h := source.Buffer
	switch {
	case h.Owner == nil:
		return ErrZeroBuffer
	case block.Kind == wire.Write && h.Access&wire.Writable == 0:
		return invalid("cannot write to a read-only buffer")
	}
	b.kind, b.offers, b.gpu = block.Kind, h.Offers, h.GPU
	b.op.Remote, b.op.Local, b.op.Backing, b.op.Index = h.Range, block.Memory, block.Backing, block.Index
	if block.Layout != nil {
		return b.bindTensor(block.Layout, source.Layout)
	}
	size := uint64(len(block.Memory))
	switch {
	case block.Kind == wire.Read && size < h.Size:
		return invalid("the destination has %d bytes, too small for the buffer's %d", size, h.Size)
	case block.Kind == wire.Write && size > h.Size:
		return invalid("the source has %d bytes, too large for the buffer's %d", size, h.Size)
	}
	b.op.Remote.Size = min(size, h.Size)
	b.op.Local = block.Memory[:b.op.Remote.Size]
	return nil
}

func (b *Bound) bindTensor(local, remote *Layout) (err error) {
	b.strides, err = pairLayouts(b.kind, local, len(b.op.Local), remote, int(b.op.Remote.Size))
	switch {
	case err != nil:
	case b.strides == nil: // An empty operation is still sent, so that it fails if the buffer was dropped.
		b.op.Local, b.op.Backing, b.op.Remote.Size = nil, nil, 0
	case b.strides.Direct():
		b.ranges = stage.Ranges(b.strides, b.op)
	}
	return err
}

// Kind says whether it reads or writes.
func (b *Bound) Kind() wire.Kind { return b.kind }

// size returns how many bytes it moves.
func (b *Bound) size() uint64 {
	if b.strides == nil {
		return b.op.Remote.Size
	}
	return uint64(b.strides.Runs() * b.strides.Run)
}

func (b *Bound) gpus() transport.GPUs {
	return transport.GPUs{Local: b.op.Backing.Device().Number(), Remote: b.gpu}
}

// EnsureBacking takes a backing from newBacking if the block has none and may go over
// ibverbs, so that its memory is registered once for all its runs.
func (b *Bound) EnsureBacking(newBacking func(memory []byte) *transport.Backing) {
	if b.op.Backing != nil || b.offers&wire.Verbs == 0 || len(b.op.Local) == 0 {
		return
	}
	b.op.Backing = newBacking(b.op.Local)
	for i := range b.ranges {
		b.ranges[i].Backing = b.op.Backing
	}
}

// Footprints returns the local bytes of a tensor's elements.
func (b *Bound) Footprints() (all []stride.Footprint) {
	switch p := b.strides; {
	case p == nil:
		return nil
	case p.Local.Table == nil || b.ranges == nil:
		return footprints(p, p.Local, b.op.Local)
	}
	for i := range b.ranges {
		all = append(all, claim.Of(b.ranges[i].Local).Footprint())
	}
	return all
}

// footprints returns the bytes of one of p's views, which lies in that memory.
func footprints(p *stride.Plan, v stride.View, memory []byte) (all []stride.Footprint) {
	v.Offset += int64(transport.AddressOf(memory))
	if v.Table == nil {
		return []stride.Footprint{stride.NewFootprint(p.Shape, p.Run, v)}
	}
	step := stride.NewFootprint(p.Shape[1:], p.Run, stride.View{Offset: v.Offset, Strides: v.Strides[1:]})
	for _, offset := range v.Table {
		all = append(all, step.Shift(offset))
	}
	return all
}

// CheckOverlap is for a source in this process, whose whole buffer is own. It refuses a copy
// that would read bytes that it had already written. A copy of bytes onto themselves is harmless.
func (b *Bound) CheckOverlap(own []byte) error {
	if !b.op.Remote.Within(uint64(len(own))) { // which the transfer will report
		return nil
	}
	own = own[b.op.Remote.Offset:][:b.op.Remote.Size]
	here, there, p := claim.Of(b.op.Local), claim.Of(own), b.strides
	switch {
	case !here.Overlaps(there), p == nil && here == there:
		return nil
	case p == nil:
		return invalid("data race: the local memory %v overlaps the buffer's own %v", here, there)
	}
	local, remote := footprints(p, p.Local, b.op.Local), footprints(p, p.Remote, own)
	sameStart := func(a, b stride.Footprint) bool { return a.Start == b.Start }
	if slices.Equal(p.Local.Strides, p.Remote.Strides) && slices.EqualFunc(local, remote, sameStart) {
		return nil
	}
	claims := claim.NewSet()
	_ = claims.ClaimAll(remote, false) // the first claims cannot race
	if claims.ClaimAll(local, true) != nil {
		return invalid("data race: the local tensor overlaps the buffer's own elements in %v", there)
	}
	return nil
}
