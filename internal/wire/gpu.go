package wire

import "fmt"

// GPU is one more than a CUDA device's ordinal in its process. Zero is the host.
type GPU uint8

// MaxGPU is how many GPUs a process can use.
const MaxGPU = 64

func (g GPU) String() string {
	if g == 0 {
		return "host memory"
	}
	return fmt.Sprintf("GPU %d", g-1)
}

// The methods for a GPU's memory.
const (
	GatherMethod  Method = 14 + iota // stage service: Ranges, answered by a status each
	ScatterMethod                    // stage service: the same
	BorrowMethod                     // IPC service: a Range, answered by a Loan for each segment
	ReturnMethod                     // IPC service: a Range, not answered
)

// Recall is the code of a message, not a reply, whose body is the Range of a
// buffer that is being dropped.
const Recall = 0xfe

// Loan is one segment of a GPU's memory, of those that a buffer lies in.
type Loan struct {
	Buffer     Range // with its address in the owner as the offset
	Access     Access
	Base, Size uint64 // the segment's, in the owner
	File       bool   // a descriptor follows, which is used instead of the handle
	Handle     [64]byte
	Fabric     bool // the handle is a fabric's, and not one of CUDA IPC
}

// Append encodes the loan.
func (l *Loan) Append(b []byte) []byte {
	b = le.AppendUint64(le.AppendUint64(append(l.Buffer.Append(b), byte(l.Access)), l.Base), l.Size)
	b = append(b, flag(l.File))
	if l.Fabric { // The first release finds an IPC handle of zeros, and takes another route.
		b = append(b, make([]byte, len(l.Handle))...)
	}
	return append(b, l.Handle[:]...)
}

// ParseLoan decodes a loan, and checks that its segment holds some of its buffer.
func ParseLoan(b []byte) (Loan, error) {
	r := reader{rest: b}
	l := Loan{ParseRange(r.bytes(RangeSize)), Access(r.u8()), r.u64(), r.u64(), r.u8() != 0, [64]byte(r.bytes(64)), false}
	if len(r.rest) >= len(l.Handle) {
		l.Handle, l.Fabric = [64]byte(r.bytes(64)), true
	}
	if max(l.Buffer.Offset, l.Buffer.Size, l.Base, l.Size) > 1<<60 || max(l.Base, l.Buffer.Offset) >= min(l.Base+l.Size, l.Buffer.Offset+l.Buffer.Size) {
		return l, fmt.Errorf("%w: a segment outside its buffer", ErrProtocol)
	}
	return l, r.check("loan")
}
