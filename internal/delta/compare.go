package delta

import "math/bits"

// Changes fall at random, so a branch on each comparison would often be mispredicted.
// Instead a whole page is compared with hardly any, and then only its changes are visited.
const (
	word = 8
	line = 8 * word
	page = 64 * line
)

// offsets has room for each byte of a page, and for what is written past the last.
type offsets [page + 2]uint16

// lowBits has all but the top bit of each field of that many bits.
func lowBits(field int) uint64 {
	const all = ^uint64(0)
	return ^(all / (all >> (64 - field)) << (field - 1))
}

// nonzero sets the top bit of each field that is not zero, by a carry from its [lowBits].
func nonzero(x, low uint64) uint64 { return (x&low + low | x) &^ low }

func xor(a, b *[line]byte, i int) uint64 { return le.Uint64(a[i*word:]) ^ le.Uint64(b[i*word:]) }

// comparePlainly lists the last byte of each element that differs, and returns how many there are.
func comparePlainly(list *offsets, old, updated *[page]byte, width int) (count int) {
	var lines uint64
	for at := 0; at <= page-line; at += line {
		a, b := (*[line]byte)(old[at:]), (*[line]byte)(updated[at:])
		changes := xor(a, b, 0) | xor(a, b, 1) | xor(a, b, 2) | xor(a, b, 3) | xor(a, b, 4) | xor(a, b, 5) | xor(a, b, 6) | xor(a, b, 7)
		lines = lines>>1 | (changes|-changes)&(1<<63)
	}
	for low := lowBits(8 * width); lines != 0; lines &= lines - 1 {
		at := bits.TrailingZeros64(lines) & 63 * line
		a, b := (*[line]byte)(old[at:]), (*[line]byte)(updated[at:])
		var mask uint64
		for i := range line / word {
			// The product gathers each byte's top bit in the top byte.
			mask = mask>>8 | nonzero(xor(a, b, i), low)*0x0002040810204081>>56<<56
		}
		for ; mask != 0; mask &= mask - 1 {
			list[count] = uint16(at + bits.TrailingZeros64(mask))
			count++
		}
	}
	return count
}

// differInMore reports whether more than limit elements differ in the blocks' whole lines.
func differInMore(old, updated []byte, width, limit int) bool {
	for low := lowBits(8 * width); len(old) >= line && limit >= 0; old, updated = old[line:], updated[line:] {
		a, b := (*[line]byte)(old), (*[line]byte)(updated)
		var flags uint64
		for i := range line / word {
			flags = flags>>1 | nonzero(xor(a, b, i), low)
		}
		limit -= bits.OnesCount64(flags)
	}
	return limit < 0
}
