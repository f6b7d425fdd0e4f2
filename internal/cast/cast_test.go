package cast

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var formats = map[Type]format{Float64: {11, 52}, Float32: {8, 23}, Float16: {5, 10}, BFloat16: {8, 7}}

// valueOf and nearest are the reference. They work in float64, in which all of their steps are exact.
func valueOf(x uint64, t Type) float64 {
	f := formats[t]
	top := 1<<f.exponent - 1
	exponent, fraction := int(x>>f.fraction)&top, float64(x%(1<<f.fraction))
	sign := 1 - 2*float64(x>>(f.exponent+f.fraction))
	switch {
	case exponent == top && fraction != 0:
		return math.NaN()
	case exponent == top:
		return math.Inf(int(sign))
	case exponent > 0:
		fraction += math.Ldexp(1, f.fraction)
	}
	return sign * math.Ldexp(fraction, max(exponent, 1)-top/2-f.fraction)
}

func nearest(v float64, t Type) float64 {
	f := formats[t]
	bias := 1<<(f.exponent-1) - 1
	_, exponent := math.Frexp(v)
	unit := max(exponent-1, 1-bias) - f.fraction
	v = math.Ldexp(math.RoundToEven(math.Ldexp(v, -unit)), unit)
	if math.Abs(v) >= math.Ldexp(1, bias+1) {
		return math.Copysign(math.Inf(1), v)
	}
	return v
}

// converted casts values that lie at odd addresses, and checks that nothing else is written.
func converted(t *testing.T, values []uint64, to, from Type) []uint64 {
	src := []byte{0}
	for _, x := range values {
		src = le.AppendUint64(src, x)[:len(src)+int(from.Size())]
	}
	dst := make([]byte, 1+len(values)*int(to.Size())+64)
	Slice(dst[1:], to, src[1:], from)
	require.Equal(t, make([]byte, 65), append(dst[:1:1], dst[len(dst)-64:]...))
	out := make([]uint64, len(values))
	for i := range out {
		out[i] = le.Uint64(dst[1+i*int(to.Size()):]) & (1<<(8*to.Size()) - 1)
	}
	return out
}

// samples are all values of 16 bits. Of a wider type, they are values at and beside a tie at every bit.
func samples(t Type) (values []uint64) {
	if t.Size() == 2 {
		for x := range uint64(1 << 16) {
			values = append(values, x)
		}
		return values
	}
	f, random := formats[t], rand.New(rand.NewPCG(1, 2))
	for exponent := range uint64(1 << f.exponent) {
		// Only the ends of each type's range differ from the middle.
		power := int(exponent) - f.bias()
		if !slices.ContainsFunc([]int{-1023, -150, -143, -136, -129, -24, -17, 0, 15, 127, 1023}, func(end int) bool { return max(power-end, end-power) <= 3 }) {
			continue
		}
		for bit := range f.fraction + 1 {
			for _, above := range []uint64{random.Uint64(), math.MaxUint64} {
				tie := (above<<1 | 1) << bit
				for _, fraction := range []uint64{tie - 1, tie, tie + 1} {
					values = append(values, (random.Uint64N(2)<<f.exponent|exponent)<<f.fraction|fraction%(1<<f.fraction))
				}
			}
		}
	}
	return values
}

func TestEveryPairRoundsOnceToNearestEven(t *testing.T) {
	for from := range formats {
		values := samples(from)
		for to := range formats {
			for i, y := range converted(t, values, to, from) {
				got, want := valueOf(y, to), valueOf(values[i], from)
				if to != from {
					want = nearest(want, to)
				}
				if math.Float64bits(got) != math.Float64bits(want) && (!math.IsNaN(got) || !math.IsNaN(want)) {
					t.Fatalf("%v %#x became %v %#x, which is %g and not %g", from, values[i], to, y, got, want)
				}
			}
		}
	}
}

// The plain loops are what other processors run.
func TestPlainLoopsGiveTheSameBits(t *testing.T) {
	for _, c := range []struct {
		to, from Type
		plain    func(dst, src []byte)
	}{{Float32, Float16, widenFloat16}, {Float32, BFloat16, widenBFloat16}, {Float16, Float32, narrowToFloat16}, {BFloat16, Float32, narrowToBFloat16}} {
		var src []byte
		values := samples(c.from)
		for _, x := range values {
			src = le.AppendUint64(src, x)[:len(src)+int(c.from.Size())]
		}
		got, want := make([]byte, len(values)*int(c.to.Size())), make([]byte, len(values)*int(c.to.Size()))
		c.plain(got, src)
		Slice(want, c.to, src, c.from)
		assert.True(t, string(got) == string(want), "%v to %v", c.from, c.to)
	}
}

func TestNarrowingUndoesWidening(t *testing.T) {
	for narrow := range formats {
		for wide := range formats {
			if values := samples(narrow); wide.Size() > narrow.Size() {
				assert.True(t, slices.Equal(values, converted(t, converted(t, values, wide, narrow), narrow, wide)), "%v through %v", narrow, wide)
			}
		}
	}
}

func TestNaNGivesFixedBitsWhereverItLies(t *testing.T) {
	for _, c := range []struct {
		to, from  Type
		nan, want uint64
	}{
		{BFloat16, Float32, 0x7f800001, 0x7fc0},
		{BFloat16, Float32, 0xffffffff, 0xffff},
		{BFloat16, Float32, 0x7f81ffff, 0x7f81},
		{Float16, Float32, 0xff800001, 0xfe00},
		{Float16, Float32, 0x7f803fff, 0x7c01},
		{Float32, Float16, 0x7c01, 0x7f802000},
		{Float32, Float64, 0x7ff0000000000001, 0x7fc00000},
	} {
		for at := range 2*group + 3 {
			values, want := make([]uint64, 2*group+3), make([]uint64, 2*group+3)
			values[at], want[at] = c.nan, c.want
			require.Equal(t, want, converted(t, values, c.to, c.from), "%v %#x to %v", c.from, c.nan, c.to)
		}
	}
}

func TestOnlyTheFourFloatsAreTypes(t *testing.T) {
	for name, want := range map[string]Type{"float64": 1, "float32": 2, "float16": 3, "bfloat16": 4, "int32": 0, "": 0} {
		assert.Equal(t, want, Of(name))
		assert.Equal(t, want != None, want.Valid())
	}
	assert.False(t, Type(5).Valid())
	assert.Zero(t, Type(255).Size())
}
