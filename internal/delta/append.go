package delta

import (
	"encoding/binary"
	"math/bits"
)

// Changes fall at random, so a branch on each comparison would often be mispredicted. Instead
// a page is sieved without branches, first for the lines that differ and then for their words.
const (
	word = 8
	line = 8 * word
	page = 64 * line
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
	shift int // from elements to bytes
	next  int // the element after the last entry's
	words [page / word]uint16
	// A page's entries are longest if each of its bytes is one. Values are stored as whole words.
	entries [2*page + binary.MaxVarintLen64 + word]byte
}

// encode returns the entries for the page at an offset. They are valid until the next call.
func (e *encoder) encode(old, updated *[page]byte, offset int) []byte {
	shift, next, size := e.shift&3, e.next, 0
	width := 1 << shift
	element := ^uint64(0) >> (64 - 8*width)
	for _, at := range e.changedWords(old, updated) {
		values := le.Uint64(updated[at:])
		for changes := le.Uint64(old[at:]) ^ values; changes != 0; {
			within := bits.TrailingZeros64(changes) >> 3 &^ (width - 1)
			changes &^= element << (8 * within & 63)
			index := (offset + int(at) + within) >> shift
			if gap := index - next; gap < longGap {
				e.entries[size] = byte(gap)
			} else {
				e.entries[size] = longGap
				size += binary.PutUvarint(e.entries[size+1:], uint64(gap-longGap))
			}
			le.PutUint64(e.entries[size+1:], values>>(8*within&63))
			size, next = size+1+width, index+1
		}
	}
	e.next = next
	return e.entries[:size]
}

// changedWords returns the offsets of the words that differ.
func (e *encoder) changedWords(old, updated *[page]byte) []uint16 {
	var lines uint64
	for at := 0; at <= page-line; at += line {
		a, b := (*[line]byte)(old[at:]), (*[line]byte)(updated[at:])
		changes := xor(a, b, 0) | xor(a, b, 1) | xor(a, b, 2) | xor(a, b, 3) | xor(a, b, 4) | xor(a, b, 5) | xor(a, b, 6) | xor(a, b, 7)
		lines = lines>>1 | (changes|-changes)&(1<<63)
	}
	count := uint(0)
	for ; lines != 0; lines &= lines - 1 {
		at := bits.TrailingZeros64(lines) & 63 * line
		a, b := (*[line]byte)(old[at:]), (*[line]byte)(updated[at:])
		for i := range line / word {
			changes := xor(a, b, i)
			e.words[count%(page/word)] = uint16(at + i*word)
			count += uint((changes | -changes) >> 63)
		}
	}
	return e.words[:count]
}

func xor(a, b *[line]byte, i int) uint64 { return le.Uint64(a[i*word:]) ^ le.Uint64(b[i*word:]) }

// differInMore reports whether more than limit elements differ in the blocks' whole lines.
func differInMore(old, updated []byte, width, limit int) bool {
	// Adding to an element all its bits but the top one carries into that, unless they are zero.
	low := ^(^uint64(0) / (^uint64(0) >> (64 - 8*width)) << (8*width - 1))
	for ; len(old) >= line && limit >= 0; old, updated = old[line:], updated[line:] {
		a, b := (*[line]byte)(old), (*[line]byte)(updated)
		var flags uint64
		for i := range line / word {
			changes := xor(a, b, i)
			flags = flags>>1 | (changes&low+low|changes)&^low
		}
		limit -= bits.OnesCount64(flags)
	}
	return limit < 0
}
