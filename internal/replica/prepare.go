package replica

import (
	"context"

	"github.com/zeebo/xxh3"

	"monarch_rdma/internal/cast"
	"monarch_rdma/internal/delta"
	"monarch_rdma/internal/elements"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/usermem"
	"monarch_rdma/internal/wire"
)

// prepare is an owner's work on blocks: casting, hashing, and finding patches. It is all on request,
// and knows nothing of versions. The holder's place at the gate keeps a buffer as it is, and a
// patch from a base that was being overwritten gives the wrong hash.
func (s *Server) prepare(ctx context.Context, body []byte) (wire.Status, []byte) {
	request, err := wire.ParsePrepare(body)
	var total int64
	for i := 0; i < len(request.Blocks) && err == nil; i++ {
		_, size := sizesOf(&request.Blocks[i])
		if total += size; size == 0 {
			return wire.BadRequest, nil
		}
	}
	if err != nil || total > wire.MaxBlockBytes {
		return wire.BadRequest, nil
	}
	select {
	case s.working <- struct{}{}:
		defer func() { <-s.working }()
	case <-ctx.Done():
		return wire.Unknown, nil
	}
	own, data := takeScratch(), takeScratch()
	defer own.give()
	defer data.give()
	reply, used := wire.Blocks{All: make([]wire.Block, len(request.Blocks))}, 0
	for i := range request.Blocks {
		if status := s.prepareOne(&request.Blocks[i], request.Hash, own, data.Bytes[used:used], &reply.All[i]); status != wire.OK {
			return status, nil
		}
		used += len(reply.All[i].Data)
	}
	return wire.OK, reply.Encode()
}

// sizesOf returns those of an element and of the whole block as it travels, or zeros if it is malformed.
func sizesOf(b *wire.OwnedBlock) (itemSize, size int64) {
	from, to, count := cast.Type(b.From), cast.Type(b.To), shard.Elements(b.Shape)
	switch {
	case from == cast.None && to == cast.None && (b.ItemSize == 1 || b.ItemSize == 2 || b.ItemSize == 4 || b.ItemSize == 8):
		itemSize = b.ItemSize
	case from.Valid() && to.Valid() && from.Size() == b.ItemSize:
		itemSize = to.Size()
	}
	if count*itemSize > wire.MaxBlockSize {
		return 0, 0
	}
	return itemSize, count * itemSize
}

// prepareOne puts any data of the answer in room.
func (s *Server) prepareOne(b *wire.OwnedBlock, hash bool, own *scratch, room []byte, answer *wire.Block) wire.Status {
	if b.Inline && !s.mayInline() {
		return wire.RouteOff
	}
	itemSize, size := sizesOf(b)
	forNew, forOld := own.halves(size)
	return s.withBlock(&b.Buffer, b, forNew, func(bytes []byte) {
		if b.Base.ID != 0 && s.mayInline() { // if the base has gone, there is no patch
			s.withBlock(&b.Base, b, forOld, func(old []byte) {
				if patch, ok := delta.Append(room, old, bytes, int(itemSize), len(bytes)/2); ok {
					answer.Form, answer.Data = wire.Patch, patch
				}
			})
		}
		if answer.Form != wire.Patch && b.Inline {
			bytes = room[:copy(room[:size], bytes)] // which stay as they are hashed, even if the buffer does not
			answer.Form, answer.Data = wire.Inline, bytes
		}
		if hash || answer.Form == wire.Patch {
			answer.Hash = xxh3.Hash(bytes)
		}
	})
}

// withBlock calls f with a block of a buffer as it travels: the buffer's own bytes if they lie so, and otherwise room.
func (s *Server) withBlock(buffer *wire.Range, b *wire.OwnedBlock, room []byte, f func([]byte)) wire.Status {
	r, status := s.regions.Acquire(buffer, wire.Read, 0)
	if r == nil {
		return status
	}
	defer r.Release()
	if low, high, ok := (&stride.View{Offset: b.Offset, Strides: b.Strides}).Bounds(b.Shape, b.ItemSize); !ok || low < 0 || high > int64(buffer.Size) {
		return wire.OutOfBounds
	}
	from := elements.View{
		Memory: r.Data[buffer.Offset:][:buffer.Size], GPU: r.GPU, Offset: b.Offset, Strides: b.Strides, ItemSize: b.ItemSize, Type: cast.Type(b.From),
	}
	if bytes, ok := from.Contiguous(b.Shape); ok && b.From == b.To {
		if usermem.Touch(bytes, false, func() { f(bytes) }) != nil {
			return wire.BadMemory
		}
		return wire.OK
	}
	itemSize, _ := sizesOf(b)
	if (&elements.Job{Shape: b.Shape, To: elements.Dense(room, b.Shape, itemSize, cast.Type(b.To)), From: from}).Copy() != nil {
		if r.GPU != nil {
			return wire.GPUFailed
		}
		return wire.BadMemory
	}
	f(room)
	return wire.OK
}
