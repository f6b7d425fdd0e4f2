package cast

import (
	"encoding/binary"
	"math/bits"
)

var le = binary.LittleEndian

// format is how many bits a type has after its sign.
type format struct{ exponent, fraction int }

var (
	f64  = format{11, 52}
	f32  = format{8, 23}
	f16  = format{5, 10}
	bf16 = format{8, 7}
)

func (f format) bias() int        { return 1<<(f.exponent-1) - 1 }
func (f format) infinity() uint64 { return (1<<f.exponent - 1) << f.fraction }

// convert converts any value. The loops below are short cuts for the usual ones.
func convert(x uint64, to, from format) uint64 {
	sign := x >> (from.exponent + from.fraction) << (to.exponent + to.fraction)
	x &= 1<<(from.exponent+from.fraction) - 1
	exponent, fraction := int(x>>from.fraction), x&(1<<from.fraction-1)
	switch {
	case x == 0:
		return sign
	case x >= from.infinity():
		payload := fraction << (64 - from.fraction) >> (64 - to.fraction)
		if payload == 0 && fraction != 0 {
			payload = 1 << (to.fraction - 1)
		}
		return sign | to.infinity() | payload
	case exponent == 0:
		shift := from.fraction + 1 - bits.Len64(fraction)
		exponent, fraction = 1-shift, fraction<<shift
	}
	exponent += to.bias() - from.bias()
	// The leading one goes to bit 60, and is then shifted to its place, further for a subnormal.
	significand := (fraction | 1<<from.fraction) << (60 - from.fraction)
	shift := min(60-to.fraction+max(1-exponent, 0), 62)
	rounded := (significand + 1<<(shift-1) - 1 + significand>>shift&1) >> shift
	// The leading one adds to the exponent, and so does a carry.
	return sign | min(uint64(max(exponent-1, 0))<<to.fraction+rounded, to.infinity())
}

func widenBFloat16(dst, src []byte) {
	for ; len(src) >= 8 && len(dst) >= 16; dst, src = dst[16:], src[8:] {
		x := le.Uint64(src)
		le.PutUint64(dst, x&0xffff<<16|x>>16<<48)
		le.PutUint64(dst[8:], x>>32&0xffff<<16|x>>48<<48)
	}
	for ; len(src) >= 2; dst, src = dst[4:], src[2:] {
		le.PutUint32(dst, uint32(le.Uint16(src))<<16)
	}
}

func narrowToBFloat16(dst, src []byte) {
	for i := range len(src) / 4 {
		x := le.Uint32(src[4*i : 4*i+4])
		y := (x + 0x7fff + x>>16&1) >> 16
		if x<<1 > 0xff<<24 {
			y = uint32(convert(uint64(x), bf16, f32))
		}
		le.PutUint16(dst[2*i:2*i+2], uint16(y))
	}
}

func widenFloat16(dst, src []byte) {
	for i := range len(src) / 2 {
		x := uint32(le.Uint16(src[2*i : 2*i+2]))
		size := x & 0x7fff
		y := x>>15<<31 | (size<<13 + (127-15)<<23)
		if size < 1<<10 || size >= 31<<10 {
			y = uint32(convert(uint64(x), f32, f16))
		}
		le.PutUint32(dst[4*i:4*i+4], y)
	}
}

func narrowToFloat16(dst, src []byte) {
	for i := range len(src) / 4 {
		x := le.Uint32(src[4*i : 4*i+4])
		size := x&^(1<<31) - (127-15)<<23
		y := x>>31<<15 | (size+0xfff+size>>13&1)>>13
		if size < 1<<23 || size >= 31<<23 {
			y = uint32(convert(uint64(x), f16, f32))
		}
		le.PutUint16(dst[2*i:2*i+2], uint16(y))
	}
}

func widenToFloat64(dst, src []byte) {
	for i := range len(src) / 4 {
		x := uint64(le.Uint32(src[4*i : 4*i+4]))
		size := x &^ (1 << 31)
		y := x>>31<<63 | (size<<29 + (1023-127)<<52)
		if size < 1<<23 || size >= 255<<23 {
			y = convert(x, f64, f32)
		}
		le.PutUint64(dst[8*i:8*i+8], y)
	}
}

func narrowToFloat32(dst, src []byte) {
	for i := range len(src) / 8 {
		x := le.Uint64(src[8*i : 8*i+8])
		size := x&^(1<<63) - (1023-127)<<52
		y := x>>63<<31 | (size+1<<28-1+size>>29&1)>>29
		if size < 1<<52 || size >= 255<<52 {
			y = convert(x, f32, f64)
		}
		le.PutUint32(dst[4*i:4*i+4], uint32(y))
	}
}

// narrowFloat64To16Bits does not go through float32, which would round twice.
func narrowFloat64To16Bits(dst, src []byte, to format) {
	for i := range len(src) / 8 {
		le.PutUint16(dst[2*i:2*i+2], uint16(convert(le.Uint64(src[8*i:8*i+8]), to, f64)))
	}
}
