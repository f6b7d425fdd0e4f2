package wire

import (
	"fmt"
	"math"
)

// The methods of the block service. An owner answers the first three, and a replica the others.
const (
	PrepareMethod Method = 48 + iota // a Prepare, answered by Blocks
	ReportMethod                     // a Report, answered by Sources
	QuitMethod                       // a Report, of which only Gate, Member and Round count
	TakeMethod                       // a Take, answered by Blocks
	OverlapMethod                    // a Take, answered by a byte for each block: whether the replica's layout has it
)

// Limits of the block service.
const (
	MaxBlockSize  = 1 << 20
	MaxBlockDims  = 24      // more than a block can have, since none of its dimensions is of one step
	MaxBlocks     = 96      // in one request, but for OverlapMethod
	MaxBlockIDs   = 3 << 10 // in one request of OverlapMethod
	MaxBlockBytes = 2 << 20 // bytes in the blocks of one request
	// MaxBlockReply is the longest body of a reply.
	MaxBlockReply = MaxBlockBytes + MaxBody
)

// BlockID names some elements of an owner's snapshot, and the dtype that they travel in.
type BlockID [16]byte

// BlockView is where a block's elements lie in a buffer, in bytes.
type BlockView struct {
	Offset         int64
	Shape, Strides []int64
}

// Prepare asks an owner to work on some blocks of its buffers.
type Prepare struct {
	Hash   bool // the reply is to have their hashes
	Blocks []OwnedBlock
}

// OwnedBlock is one of them.
type OwnedBlock struct {
	Buffer Range
	// Base, unless its ID is zero, is a buffer with the same layout, for a patch to start from.
	Base Range
	BlockView
	ItemSize int64
	From, To uint8 // the buffer's dtype and the block's, as package cast numbers them
	Inline   bool  // the reply is to have its bytes, if it has no patch
}

// Append encodes the request. A buffer is spelled out only if it differs from the last block's.
func (p *Prepare) Append(b []byte) []byte {
	e := encoder{b: b}
	e.flags(p.Hash)
	e.numbers(int64(len(p.Blocks)))
	var last OwnedBlock
	for _, block := range p.Blocks {
		e.flags(block.Inline, block.Buffer != last.Buffer, block.Base != last.Base)
		if block.Buffer != last.Buffer {
			e.b = block.Buffer.Append(e.b)
		}
		if block.Base != last.Base {
			e.b = block.Base.Append(e.b)
		}
		e.b = append(e.b, block.From, block.To)
		e.numbers(block.ItemSize)
		e.blockView(&block.BlockView)
		last = block
	}
	return e.b
}

// ParsePrepare decodes the request. It does not check that a block fits its buffer.
func ParsePrepare(b []byte) (p Prepare, err error) {
	err = decode(b, "request to prepare blocks", func(d *decoder) {
		d.flags(&p.Hash)
		var block OwnedBlock
		for left := d.count(MaxBlocks); left > 0 && d.err == nil; left-- {
			var newBuffer, newBase bool
			if d.flags(&block.Inline, &newBuffer, &newBase); newBuffer {
				block.Buffer = ParseRange(d.bytes(RangeSize))
			}
			if newBase {
				block.Base = ParseRange(d.bytes(RangeSize))
			}
			block.From, block.To, block.ItemSize, block.BlockView = d.u8(), d.u8(), d.number(), d.blockView()
			p.Blocks = append(p.Blocks, block)
		}
	})
	return p, err
}

// Take asks a replica for some blocks of the version that it is filling, or has filled.
type Take struct {
	Contact Range // the buffer whose key opens the replica
	Round   uint64
	// Patches and Inline say which forms the reply may have, besides Located and Absent.
	Patches, Inline bool
	// Carry asks for the bytes inline, wherever a patch is not given.
	Carry bool
	IDs   []BlockID
}

// Append encodes the request.
func (t *Take) Append(b []byte) []byte {
	e := encoder{b: le.AppendUint64(t.Contact.Append(b), t.Round)}
	e.flags(t.Patches, t.Inline, t.Carry)
	e.numbers(int64(len(t.IDs)))
	for _, id := range t.IDs {
		e.b = append(e.b, id[:]...)
	}
	return e.b
}

// ParseTake decodes the request.
func ParseTake(b []byte) (t Take, err error) {
	err = decode(b, "request for blocks", func(d *decoder) {
		t.Contact, t.Round = ParseRange(d.bytes(RangeSize)), d.u64()
		d.flags(&t.Patches, &t.Inline, &t.Carry)
		for left := d.count(MaxBlockIDs); left > 0 && !d.short; left-- {
			t.IDs = append(t.IDs, BlockID(d.bytes(len(BlockID{}))))
		}
	})
	return t, err
}

// Form says how a reply gives a block.
type Form uint8

// The forms.
const (
	AsAsked Form = iota // from an owner: it is to be read where the request has said
	Located             // from a replica: it is to be read where the reply says
	Inline              // Data is its bytes
	Patch               // Data turns the base into it
	Absent              // the replica cannot give it in a form that is wanted
)

// Blocks answers a request for some. From a replica that does not have them all yet, it has none.
type Blocks struct {
	Waited bool // the replica had to wait for them
	All    []Block
}

// Block is the answer for one.
type Block struct {
	Form Form
	Hash uint64 // the owner's, of its elements in order
	Data []byte
	// For Located, a buffer of the replica's, without its Owner. A view with no dimensions is contiguous.
	Buffer Handle
	BlockView
}

// Append encodes the reply.
func (r *Blocks) Append(b []byte) []byte {
	e := encoder{b: b}
	e.flags(r.Waited)
	e.numbers(int64(len(r.All)))
	for i := range r.All {
		block := &r.All[i]
		e.b = le.AppendUint64(append(e.b, byte(block.Form)), block.Hash)
		switch block.Form {
		case Located:
			e.b = block.Buffer.Range.Append(append(e.b, byte(block.Buffer.GPU), byte(block.Buffer.Offers)))
			e.blockView(&block.BlockView)
		case Inline, Patch:
			e.numbers(int64(len(block.Data)))
			e.b = append(e.b, block.Data...)
		}
	}
	return e.b
}

// Encode is Append to a body of its own.
func (r *Blocks) Encode() []byte {
	size := 8
	for i := range r.All {
		size += len(r.All[i].Data) + 128
	}
	return r.Append(NewBody(size)[:0])
}

// ParseBlocks decodes the reply. Its Data are parts of b.
func ParseBlocks(b []byte) (r Blocks, err error) {
	err = decode(b, "reply with blocks", func(d *decoder) {
		d.flags(&r.Waited)
		for left := d.count(MaxBlocks); left > 0 && d.err == nil; left-- {
			block := Block{Form: Form(d.u8()), Hash: d.u64()}
			switch d.require(block.Form <= Absent); block.Form {
			case Located:
				block.Buffer = Handle{GPU: GPU(d.u8()), Offers: Routes(d.u8()), Range: ParseRange(d.bytes(RangeSize))}
				d.require(block.Buffer.GPU <= MaxGPU && block.Buffer.Size > 0 && block.Buffer.Within(math.MaxInt64))
				block.BlockView = d.blockView()
			case Inline, Patch:
				block.Data = d.bytes(d.count(MaxBlockSize))
			}
			r.All = append(r.All, block)
		}
	})
	return r, err
}

func (e *encoder) blockView(v *BlockView) {
	e.numbers(v.Offset, int64(len(v.Shape)))
	e.numbers(v.Shape...)
	e.numbers(v.Strides...)
}

// blockView refuses one that has no elements, or more than a block's.
func (d *decoder) blockView() BlockView {
	v := BlockView{Offset: d.number()}
	dims := d.count(MaxBlockDims)
	v.Shape, v.Strides = d.numbers(dims), d.numbers(dims)
	room := int64(MaxBlockSize)
	for _, n := range v.Shape {
		d.require(0 < n && n <= room)
		room /= max(n, 1)
	}
	return v
}

// decode runs a parser that has to use all of b.
func decode(b []byte, what string, body func(*decoder)) error {
	d := decoder{reader: reader{rest: b}}
	if body(&d); d.err != nil || d.short || len(d.rest) > 0 {
		return fmt.Errorf("%w: a malformed %s", ErrProtocol, what)
	}
	return nil
}
