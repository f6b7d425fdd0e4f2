// Package wire encodes everything that crosses between processes: handles,
// the handshake and frames. docs/formats.md is its specification. Integers are
// little-endian, and no parser here trusts its input.
package wire

import (
	"encoding/binary"
	"errors"
	"strconv"
)

var le = binary.LittleEndian

// ErrProtocol is wrapped by errors that show a peer breaking the protocol.
var ErrProtocol = errors.New("protocol violation")

// reader consumes a byte string. Reading past the end yields zeros and sets
// short, so that a parser checks once, at its end.
type reader struct {
	rest  []byte
	short bool
}

func (r *reader) bytes(n int) []byte {
	if n > len(r.rest) {
		r.rest, r.short = nil, true
		return make([]byte, n)
	}
	taken := r.rest[:n]
	r.rest = r.rest[n:]
	return taken
}

func (r *reader) u8() uint8    { return r.bytes(1)[0] }
func (r *reader) u16() uint16  { return le.Uint16(r.bytes(2)) }
func (r *reader) u32() uint32  { return le.Uint32(r.bytes(4)) }
func (r *reader) u64() uint64  { return le.Uint64(r.bytes(8)) }
func (r *reader) text() string { return string(r.bytes(int(r.u8()))) }

// MaxText is the longest name or address that a handle can hold.
const MaxText = 255

func appendText(b []byte, s string) []byte {
	s = s[:min(len(s), MaxText)]
	return append(append(b, byte(len(s))), s...)
}

// Printable escapes and shortens text from another process, for a message or a log.
func Printable(text string) string {
	quoted := strconv.QuoteToASCII(text[:min(len(text), 500)])
	return quoted[1 : len(quoted)-1]
}

func flag(set bool) byte {
	if set {
		return 1
	}
	return 0
}
