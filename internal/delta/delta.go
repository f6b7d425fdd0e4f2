// Package delta makes and applies exact patches between two blocks of equal length.
//
// A block is elements of 1, 2, 4 or 8 bytes, which are compared as bits. A patch has an
// entry for each element that has changed, in rising order, and nothing else. An entry is
// a gap and then the element's new bytes. The gap is how many elements lie between it and the
// previous entry's, or the block's start. Below 255 it is one byte. Otherwise it is the
// byte 255 and then the rest of the gap, as in [binary.AppendUvarint].
package delta

import (
	"encoding/binary"
	"fmt"

	"monarch_rdma/internal/wire"
)

const longGap = 255

var le = binary.LittleEndian

func isWhole(block []byte, width int) bool {
	return (width == 1 || width == 2 || width == 4 || width == 8) && len(block)%width == 0
}

// Apply patches a block in place. Any patch is safe: a bad one gives an error that wraps
// wire.ErrProtocol, and leaves the block patched up to the bad entry.
func Apply(block, patch []byte, width int) error {
	if !isWhole(block, width) {
		return fmt.Errorf("%w: a patch with elements of %d bytes for a block of %d", wire.ErrProtocol, width, len(block))
	}
	for at, i := 0, 0; i < len(patch); at, i = at+width, i+width {
		gap := int(patch[i])
		i++
		if gap == longGap {
			rest, size := binary.Uvarint(patch[i:])
			if size <= 0 {
				return fmt.Errorf("%w: a patch with a malformed gap", wire.ErrProtocol)
			}
			gap, i = gap+int(min(rest, uint64(len(block)))), i+size
		}
		at += gap * width
		switch {
		case at >= len(block):
			return fmt.Errorf("%w: a patch that reaches beyond its block of %d bytes", wire.ErrProtocol, len(block))
		case len(patch)-i < width:
			return fmt.Errorf("%w: a patch that ends inside an entry", wire.ErrProtocol)
		case width == 2:
			le.PutUint16(block[at:], le.Uint16(patch[i:]))
		case width == 4:
			le.PutUint32(block[at:], le.Uint32(patch[i:]))
		case width == 8:
			le.PutUint64(block[at:], le.Uint64(patch[i:]))
		default:
			block[at] = patch[i]
		}
	}
	return nil
}
