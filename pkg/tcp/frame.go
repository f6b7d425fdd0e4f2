package tcp

import (
	"bytes"
	"errors"
	"slices"
	"sync"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/once"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// frame is one request of a holder's, from its cut to its reply.
type frame struct {
	job    *transport.Job
	pieces []transport.Piece
	rider  *transport.Rider // or nil
	size   uint64
	lone   bool // nothing else was under way, so its waiter is likely to come for it

	vector  sock.Vector
	request []byte
	reply   []byte
	phase   int // of the reply. After unread, vector is for receiving
}

// The phases of a reply.
const (
	unread = iota
	inHead
	inPayload
)

var frames = sync.Pool{New: func() any { return new(frame) }}

// errBadReply ends a frame for good: an owner that sends one would do so again.
var errBadReply = fault.Errorf(fault.Failed, "%w: the owner's reply does not match the request", wire.ErrProtocol)

var errForgotten = fault.Errorf(fault.Unreachable, "lost touch with the owner, which may or may not have the write and its signal or message")

// settle hands the pieces back to their job, and recycles the frame.
func (f *frame) settle() {
	job := f.job
	f.vector.Reset()
	job.Settle(f.pieces)
	clear(f.pieces)
	f.job, f.rider = nil, nil
	frames.Put(f)
}

func (f *frame) isWholeJob() bool {
	size := uint64(0)
	for i := range f.pieces {
		size += f.pieces[i].Size
	}
	return size == f.job.Size && len(f.pieces) == len(f.job.Ops)
}

// stagger moves the first KiB of a long payload to its end.
//
// AMD's Zen 3 copies ten times slower if the destination is 1 to 31 bytes further into its page
// than the source. A tensor starts near the start of a page, and so does a reply in the kernel's
// buffers, so the short heads of replies would often make it so.
func (f *frame) stagger() {
	const shift, worthwhile = 1 << 10, 32 << 10
	if first := &f.pieces[0]; first.Size >= worthwhile && len(f.pieces) < wire.MaxRanges {
		moved := *first
		moved.Size, first.Skip, first.Size = shift, first.Skip+shift, first.Size-shift
		f.pieces = append(f.pieces, moved)
	}
}

// encode readies the request, from its first byte. A piece that has already
// failed asks for nothing.
func (f *frame) encode(epoch, sequence uint64) {
	if f.rider != nil && slices.ContainsFunc(f.pieces, func(p transport.Piece) bool { return p.Err != nil }) {
		f.rider.Method = 0 // the owner then refuses it, but still knows the frame for a repeat
	}
	f.request = wire.Header{Kind: f.job.Kind, Notice: f.rider != nil, Count: len(f.pieces), Epoch: epoch, Sequence: sequence}.Append(f.request[:0])
	f.size, f.phase = 0, unread
	for i := range f.pieces {
		piece := &f.pieces[i]
		if piece.Err != nil {
			piece.Size = 0
		}
		remote := piece.Remote()
		f.request = remote.Append(f.request)
		f.size += piece.Size
	}
	if f.rider != nil {
		notice := f.rider.Message()
		f.request = notice.Append(f.request)
	}
	f.vector.Reset()
	f.vector.Add(f.request)
	if f.job.Kind == wire.Write {
		for i := range f.pieces {
			f.vector.Add(f.pieces[i].Local())
		}
	}
}

// send writes the rest of the request. A source that faults costs the stream,
// since padding in its place would land in the owner's memory.
func (f *frame) send(stream *link.Stream) error {
	defer afterFrame(f.size)
	err := stream.Send(&f.vector)
	if errors.Is(err, sock.ErrFault) {
		part, _ := f.vector.Skip()
		f.pieces[part-1].Err = transport.ErrLocalMemory
	}
	return err
}

// headSize is that of the reply up to its payload: a header, and a status for each piece and any rider.
func (f *frame) headSize() int {
	if f.rider != nil {
		return wire.HeaderSize + len(f.pieces) + 1
	}
	return wire.HeaderSize + len(f.pieces)
}

// replySize is the size of a reply that refuses nothing, and no reply is longer.
func (f *frame) replySize() int {
	size := f.headSize()
	if f.job.Kind == wire.Read {
		size += int(f.size) + len(f.pieces)
	}
	return size
}

// await reports whether receive can now do without waiting. It waits for limit at
// most, and meanwhile takes in what comes of a long reply.
func (f *frame) await(stream *link.Stream, limit time.Duration) bool {
	if f.replySize() <= smallSize/2 || !stream.Plain() {
		return f.phase == unread && stream.Expect(limit) >= f.replySize()
	}
	for start := time.Now(); stream.Expect(limit-time.Since(start)) > 0 && time.Since(start) < limit; {
		f.expectHead()
		if stream.TryReceive(&f.vector); f.vector.Done() && (f.phase == inPayload || f.expectPayload() != nil) {
			return true
		}
	}
	return false
}

// receive reads the reply, or what is left of it, into the pieces.
func (f *frame) receive(stream *link.Stream) error {
	if f.expectHead(); f.phase == inHead {
		if err := stream.Receive(&f.vector); err != nil {
			return err
		}
		if err := f.expectPayload(); err != nil || f.job.Kind == wire.Write {
			return err
		}
	}
	defer afterFrame(f.size)
	err := receiveAround(stream, &f.vector, func(part int) { f.pieces[part].Err = transport.ErrLocalMemory })
	if err == nil {
		f.record(f.reply[wire.HeaderSize:])
	}
	return err
}

func (f *frame) expectHead() {
	if f.phase == unread {
		f.reply, f.phase = resize(f.reply, f.headSize()), inHead
		f.vector.Reset()
		f.vector.Add(f.reply)
	}
}

// expectPayload follows the head of the reply.
func (f *frame) expectPayload() error {
	statuses, matches := bytes.CutPrefix(f.reply, f.request[:wire.HeaderSize])
	if !matches {
		transport.FailAll(f.pieces, errBadReply)
		return errBadReply
	}
	if f.rider != nil {
		f.rider.Unanswered, f.rider.Applied = time.Time{}, wire.Status(statuses[len(f.pieces)]) == wire.OK
	}
	if f.record(statuses[:len(f.pieces)]); f.job.Kind == wire.Write {
		return nil
	}
	f.phase = inPayload
	f.vector.Reset()
	for i := range f.pieces {
		if wire.Status(statuses[i]) == wire.OK {
			f.vector.Add(f.pieces[i].Local())
		} else {
			f.vector.Add(nil)
		}
	}
	f.vector.Add(statuses)
	return nil
}

func (f *frame) record(statuses []byte) {
	for i, status := range statuses {
		if piece := &f.pieces[i]; piece.Err == nil {
			piece.Err = wire.Status(status).Err()
		}
	}
}

// wanted reports whether a frame that was lost should be sent again. If not,
// all its pieces have errors.
func (f *frame) wanted() bool {
	if cause := f.job.Cause(); cause != nil {
		transport.FailAll(f.pieces, cause)
	} else if f.rider != nil && !once.MayRepeat(f.rider.Unanswered) {
		transport.FailAll(f.pieces, errForgotten)
	}
	for i := range f.pieces {
		if f.pieces[i].Err == nil {
			return true
		}
	}
	return false
}
