package delta

import (
	"encoding/binary"
	"math/bits"
)

// Append appends the patch that turns old into updated, which is empty if they are the same.
// If it would be longer than limit, or they are not equally many whole elements, it returns
// b and false. If old is overwritten meanwhile, the patch is well formed but may be wrong.
func Append(b, old, updated []byte, width int, limit int) ([]byte, bool) {
	if len(old) != len(updated) || !isWhole(old, width) || limit < 0 {
		return b, false
	}
	e := encoder{shift: bits.TrailingZeros(uint(width))}
	patched, counted := b, false
	for at := 0; at < len(old); at += page {
		patched = append(patched, e.encode(pageAt(old, at), pageAt(updated, at), at)...)
		size, done := len(patched)-len(b), min(at+page, len(old))
		if size > limit {
			return b, false
		}
		// Counting is far quicker than encoding, so it comes first if the patch is heading past the limit.
		if !counted && float64(size)*float64(len(old)) > float64(limit)*float64(done) {
			if differInMore(old[done:], updated[done:], width, (limit-size)/(1+width)) {
				return b, false
			}
			counted = true
		}
	}
	return patched, true
}

// pageAt pads a block's last page with zeros.
func pageAt(block []byte, at int) *[page]byte {
	if len(block)-at >= page {
		return (*[page]byte)(block[at:])
	}
	var padded [page]byte
	copy(padded[:], block[at:])
	return &padded
}

type encoder struct {
	shift   int // from elements to bytes
	next    int // the offset after the last entry's element
	changes offsets
	// A page's entries are longest if each of its bytes is one.
	entries [2*page + binary.MaxVarintLen64 + word]byte
}

// encode returns the entries for the page at an offset. They are valid until the next call.
func (e *encoder) encode(old, updated *[page]byte, offset int) []byte {
	shift, size := e.shift&3, 0
	width, next := 1<<shift, e.next-offset
	for _, last := range e.changes[:compare(&e.changes, old, updated, width)] {
		at := (int(last) + 1 - width) & (page - 1)
		if gap := (at - next) >> shift; gap < longGap {
			e.entries[size] = byte(gap)
		} else {
			e.entries[size] = longGap
			size += binary.PutUvarint(e.entries[size+1:], uint64(gap-longGap))
		}
		if at <= page-word { // whatever the width, since the next entry overwrites the excess
			le.PutUint64(e.entries[size+1:size+1+word], le.Uint64(updated[at:at+word]))
		} else {
			copy(e.entries[size+1:], updated[at:])
		}
		size, next = size+1+width, at+width
	}
	e.next = next + offset
	return e.entries[:size]
}
