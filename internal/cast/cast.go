// Package cast converts between floating-point types, with the bits that torch's CPU gives.
//
// Hosts compare hashes of what they have cast, so the result never depends on the
// processor or on a thread's floating-point mode. It is all Go and assembly, because
// a fault in C, on a user's memory, could not be recovered.
package cast

import (
	"fmt"
	"sync"
)

// Type is a floating-point type. Peers exchange these numbers.
type Type uint8

// The types. None stands for bytes that are never converted.
const (
	None Type = iota
	Float64
	Float32
	Float16
	BFloat16
)

var types = [...]struct {
	dtype string
	size  int64
	// Each takes slices with equally many elements.
	toFloat32, fromFloat32 func(dst, src []byte)
}{
	Float64:  {"float64", 8, narrowToFloat32, widenToFloat64},
	Float32:  {"float32", 4, nil, nil},
	Float16:  {"float16", 2, quickest(widenFloat16, widenFloat16Groups, 4, 2), quickest(narrowToFloat16, narrowToFloat16Groups, 2, 4)},
	BFloat16: {"bfloat16", 2, quickest(widenBFloat16, widenBFloat16Groups, 4, 2), quickest(narrowToBFloat16, narrowToBFloat16Groups, 2, 4)},
}

// Of returns the type that torch calls dtype, such as "float32", or None.
func Of(dtype string) Type {
	for t := range types {
		if types[t].dtype == dtype {
			return Type(t)
		}
	}
	return None
}

// Valid reports whether t is one of the four floating-point types. None is not.
func (t Type) Valid() bool { return t != None && int(t) < len(types) }

// Size returns the bytes in an element, or 0 if t is not valid.
func (t Type) Size() int64 {
	if !t.Valid() {
		return 0
	}
	return types[t].size
}

// String is the reverse of [Of].
func (t Type) String() string {
	if !t.Valid() {
		return fmt.Sprintf("type %d", uint8(t))
	}
	return types[t].dtype
}

// Slice converts all the elements of src into dst, which has room for them and does
// not overlap it. Neither has to be aligned. If the types are equal, or one is None, it
// copies the bytes.
//
// It rounds once, to nearest, with ties to even. A NaN keeps its sign and the
// top of its payload, and gets the quiet bit only if nothing else is left. So narrowing
// undoes widening, for every value.
func Slice(dst []byte, to Type, src []byte, from Type) {
	if to == from || to == None || from == None {
		copy(dst[:len(src):len(dst)], src)
		return
	}
	count := int64(len(src)) / from.Size()
	dst, src = dst[:count*to.Size():len(dst)], src[:count*from.Size()]
	switch {
	case to == Float32:
		types[from].toFloat32(dst, src)
	case from == Float32:
		types[to].fromFloat32(dst, src)
	case from == Float64 && to == Float16:
		narrowFloat64To16Bits(dst, src, f16)
	case from == Float64:
		narrowFloat64To16Bits(dst, src, bf16)
	default:
		throughFloat32(dst, to, src, from)
	}
}

const step = 2048 // elements, which stay in the first cache

var float32s = sync.Pool{New: func() any { return new([4 * step]byte) }}

// throughFloat32 is for sources that float32 holds exactly.
func throughFloat32(dst []byte, to Type, src []byte, from Type) {
	between := float32s.Get().(*[4 * step]byte)
	defer float32s.Put(between)
	for len(src) > 0 {
		n := min(step, int64(len(src))/from.Size())
		types[from].toFloat32(between[:4*n], src[:n*from.Size()])
		types[to].fromFloat32(dst[:n*to.Size()], between[:4*n])
		dst, src = dst[n*to.Size():], src[n*from.Size():]
	}
}

// group is how many elements the vector loops take at a time.
const group = 16

// quickest gives the vector loop, where there is one, all that it takes. That converts
// whole groups, and returns how many elements it has done. It may stop at a group with a NaN.
func quickest(plain func(dst, src []byte), groups func(dst, src []byte) int, dstSize, srcSize int) func(dst, src []byte) {
	if !hasVectors {
		return plain
	}
	return func(dst, src []byte) {
		for len(src) > 0 {
			// The garbage collector cannot interrupt assembly, so each call is kept short.
			n := groups(dst, src[:min(len(src), 1<<20)])
			if n == 0 {
				n = min(4*group, len(src)/srcSize)
				plain(dst[:n*dstSize], src[:n*srcSize])
			}
			dst, src = dst[n*dstSize:], src[n*srcSize:]
		}
	}
}
