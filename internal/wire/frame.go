package wire

import "fmt"

// Kind is the direction of an operation, as its holder sees it.
type Kind uint8

// The kinds of operation.
const (
	Read Kind = 1 + iota
	Write
)

func (k Kind) String() string {
	if k == Write {
		return "write"
	}
	return "read"
}

// Limits on one frame of the TCP service.
const (
	MaxRanges  = 1000
	MaxPayload = 64 << 20
)

// HeaderSize is the encoded size of a Header.
const HeaderSize = 24

// Header starts a request of the TCP service, and is repeated by its reply.
type Header struct {
	Kind     Kind
	Notice   bool   // a write has one, between its ranges and its payload
	Count    int    // ranges in the request
	Epoch    uint64 // that of the stream's hello
	Sequence uint64 // counts the stream's requests from zero
}

const writeWithNotice = uint32(Write) | 1<<8

// Append encodes the header.
func (h Header) Append(b []byte) []byte {
	b = le.AppendUint32(append(b, byte(h.Kind), flag(h.Notice), 0, 0), uint32(h.Count))
	return le.AppendUint64(le.AppendUint64(b, h.Epoch), h.Sequence)
}

// ParseHeader decodes the first HeaderSize bytes of b.
func ParseHeader(b []byte) (Header, error) {
	kind, count := le.Uint32(b), le.Uint32(b[4:])
	if kind != uint32(Read) && kind != uint32(Write) && kind != writeWithNotice {
		return Header{}, fmt.Errorf("%w: a frame of kind %d", ErrProtocol, kind)
	}
	if count == 0 || count > MaxRanges {
		return Header{}, fmt.Errorf("%w: a frame of %d ranges", ErrProtocol, count)
	}
	return Header{Kind(kind), kind == writeWithNotice, int(count), le.Uint64(b[8:]), le.Uint64(b[16:])}, nil
}

// ParseRanges appends the ranges in b to into, and checks their total size.
func ParseRanges(into []Range, b []byte) ([]Range, error) {
	room := uint64(MaxPayload)
	for ; len(b) >= RangeSize; b = b[RangeSize:] {
		r := ParseRange(b)
		if r.Size > room {
			return nil, fmt.Errorf("%w: a frame of more than %d bytes", ErrProtocol, MaxPayload)
		}
		room -= r.Size
		into = append(into, r)
	}
	return into, nil
}
