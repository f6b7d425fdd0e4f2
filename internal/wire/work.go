package wire

import (
	"fmt"

	"monarch_rdma/internal/stride"
)

// The methods that ask for work of the owner's CPU.
const (
	WaitMethod    Method = 5 + iota // control: a Wait, answered by a value
	AtomicMethod                    // counter service: Atomics, answered by a status and a value each
	PackMethod                      // stage service: a Chunk
	UnpackMethod                    // stage service: a Chunk
	RequestMethod                   // gate service: a Wait, answered by a GateReply
	AwaitMethod                     // gate service: nothing, answered by a GateReply
	BeginMethod                     // gate service: nothing, answered by a GateReply
	LeaveMethod                     // gate service: one byte, answered by a GateReply
	MapMethod                       // mapped service: a Range, answered by a Placement
)

// AppendValue encodes a counter's value.
func AppendValue(b []byte, value int64) []byte { return le.AppendUint64(b, uint64(value)) }

// ParseValue decodes a counter's value.
func ParseValue(b []byte) (int64, error) {
	r := reader{rest: b}
	return int64(r.u64()), r.check("value")
}

// Wait asks about a counter, or for a turn at the gate of one.
type Wait struct {
	Counter     Range
	AtLeast     int64
	Nanoseconds int64 // how long to wait for the value, or as a writer for readers
	Write       bool
}

// Append encodes the wait.
func (w *Wait) Append(b []byte) []byte {
	return append(AppendValue(AppendValue(w.Counter.Append(b), w.AtLeast), w.Nanoseconds), flag(w.Write))
}

// ParseWait decodes a wait.
func ParseWait(b []byte) (Wait, error) {
	r := reader{rest: b}
	return Wait{ParseRange(r.bytes(RangeSize)), int64(r.u64()), int64(r.u64()), r.u8() != 0}, r.check("wait")
}

// GateReply is the gate service's answer: a version, and whether the holder has been let in.
type GateReply struct {
	Version int64 // the one that it has, or can expect
	Inside  bool
}

// Append encodes the standing.
func (s *GateReply) Append(b []byte) []byte { return append(AppendValue(b, s.Version), flag(s.Inside)) }

// ParseGateReply decodes one.
func ParseGateReply(b []byte) (GateReply, error) {
	r := reader{rest: b}
	return GateReply{int64(r.u64()), r.u8() != 0}, r.check("gate reply")
}

// Atomic adds Operand to a word, or swaps it in if the word equals Compare.
type Atomic struct {
	Word             Range
	Swaps            bool
	Operand, Compare int64
}

// MaxAtomics is how many one request holds.
const MaxAtomics = 1000

// Atomics is one request. Its message's id counts the holder's requests from one.
type Atomics struct {
	Holder HolderID
	All    []Atomic
}

// Append encodes the request.
func (a *Atomics) Append(b []byte) []byte {
	b = append(b, a.Holder[:]...)
	for i := range a.All {
		op := &a.All[i]
		b = AppendValue(AppendValue(append(op.Word.Append(b), flag(op.Swaps)), op.Operand), op.Compare)
	}
	return b
}

// ParseAtomics decodes a request.
func ParseAtomics(b []byte) (Atomics, error) {
	r := reader{rest: b}
	a := Atomics{Holder: HolderID(r.bytes(16))}
	for len(r.rest) > 0 {
		a.All = append(a.All, Atomic{ParseRange(r.bytes(RangeSize)), r.u8() != 0, int64(r.u64()), int64(r.u64())})
	}
	return a, r.check("list of atomics")
}

// Limits on one Chunk.
const (
	StageSize = 2 << 20
	MaxTable  = 4096
)

// Chunk is a strided part of a buffer that fits a stage, where it lies densely.
type Chunk struct {
	Buffer Range
	Shape  []int64
	Run    int64
	View   stride.View // within Buffer
}

// Append encodes the chunk.
func (k *Chunk) Append(b []byte) []byte {
	b = AppendValue(le.AppendUint32(k.Buffer.Append(b), uint32(k.Run)), k.View.Offset)
	b = append(b, byte(len(k.Shape)), flag(k.View.Table != nil))
	for d, n := range k.Shape {
		b = AppendValue(le.AppendUint32(b, uint32(n)), k.View.Strides[d])
	}
	for _, place := range k.View.Table {
		b = AppendValue(b, place)
	}
	return b
}

// ParseChunk decodes a chunk, and checks that it fits a stage and its own Buffer.
func ParseChunk(b []byte) (Chunk, error) {
	r := reader{rest: b}
	k := Chunk{Buffer: ParseRange(r.bytes(RangeSize)), Run: int64(r.u32()), View: stride.View{Offset: int64(r.u64())}}
	dims, hasTable, size := r.u8(), r.u8() != 0, min(k.Run, StageSize+1)
	for range dims {
		n := int64(r.u32())
		k.Shape, k.View.Strides, size = append(k.Shape, n), append(k.View.Strides, int64(r.u64())), min(size*n, StageSize+1)
	}
	if size == 0 || size > StageSize || dims == 0 || hasTable && k.Shape[0] > MaxTable {
		return k, fmt.Errorf("%w: a chunk that does not fit a stage", ErrProtocol)
	}
	for i := int64(0); hasTable && i < k.Shape[0]; i++ {
		k.View.Table = append(k.View.Table, int64(r.u64()))
	}
	if low, high, ok := k.View.Bounds(k.Shape, k.Run); !ok || low < 0 || uint64(high) > k.Buffer.Size {
		return k, fmt.Errorf("%w: a chunk outside its buffer", ErrProtocol)
	}
	return k, r.check("chunk")
}

// Placement says where in a shared segment a buffer lies.
type Placement struct {
	Segment, SegmentSize uint64
	Offset, Size         uint64
	Access               Access
}

// SegmentFreed is the code of a message, not a reply, whose id is a segment
// that the owner no longer has.
const SegmentFreed = 0xff

// Append encodes the placement.
func (p *Placement) Append(b []byte) []byte {
	for _, n := range []uint64{p.Segment, p.SegmentSize, p.Offset, p.Size} {
		b = le.AppendUint64(b, n)
	}
	return append(b, byte(p.Access))
}

// ParsePlacement decodes a placement, and checks that it lies within its segment.
func ParsePlacement(b []byte) (Placement, error) {
	r := reader{rest: b}
	p := Placement{r.u64(), r.u64(), r.u64(), r.u64(), Access(r.u8())}
	if !(&Range{Offset: p.Offset, Size: p.Size}).Within(p.SegmentSize) || p.SegmentSize > 1<<56 {
		return p, fmt.Errorf("%w: a buffer outside its segment", ErrProtocol)
	}
	return p, r.check("placement")
}
