package delta

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monarch_rdma/internal/wire"
)

// blocks returns two blocks in which about that share of the elements differ, each by one bit.
func blocks(random *rand.Rand, size, width int, share float64) (old, updated []byte) {
	old = make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32())}).Read(old)
	updated = slices.Clone(old)
	for i := -1.0; share > 0; {
		i += 1 + math.Floor(random.ExpFloat64()/-math.Log1p(-share))
		if i >= float64(size/width) {
			break
		}
		updated[int(i)*width+random.IntN(width)] ^= 1 << random.IntN(8)
	}
	return old, updated
}

// plainPatch is the format, one element at a time.
func plainPatch(old, updated []byte, width int) (patch []byte) {
	gap := 0
	for at := 0; at < len(old); at += width {
		if bytes.Equal(old[at:at+width], updated[at:at+width]) {
			gap++
			continue
		}
		patch = append(patch, byte(min(gap, 255)))
		if gap >= 255 {
			patch = binary.AppendUvarint(patch, uint64(gap-255))
		}
		patch, gap = append(patch, updated[at:at+width]...), 0
	}
	return patch
}

func checkPatch(t *testing.T, old, updated []byte, width int) {
	want := append([]byte("head"), plainPatch(old, updated, width)...)
	size := len(want) - 4
	for _, limit := range []int{math.MaxInt, size, size - 1, size / 2} {
		got, ok := Append([]byte("head"), old, updated, width, limit)
		require.Equal(t, size <= limit, ok, "%d bytes with a limit of %d", size, limit)
		require.True(t, ok && bytes.Equal(want, got) || !ok && string(got) == "head")
	}
	block := slices.Clone(old)
	require.NoError(t, Apply(block, want[4:], width))
	require.True(t, bytes.Equal(updated, block))
}

func TestPatchIsExactAndSoIsItsLimit(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 300 {
		width := 1 << random.IntN(4)
		size := []int{random.IntN(200), page * random.IntN(4), random.IntN(5 * page)}[random.IntN(3)] / width * width
		old, updated := blocks(random, size, width, []float64{0, 0.001, 0.01, 0.3, 1}[random.IntN(5)])
		if same := random.IntN(size + 1); random.IntN(3) == 0 { // changes that stop part way
			copy(updated[same:], old[same:])
		}
		checkPatch(t, old, updated, width)
	}
	// The longest that a page's entries can be.
	checkPatch(t, make([]byte, 9*page), append(make([]byte, 8*page), bytes.Repeat([]byte{1}, page)...), 1)
}

func TestPlainComparisonIsTheSame(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 4))
	for _, share := range []float64{0, 0.001, 0.02, 0.5, 1} {
		for _, width := range []int{1, 2, 4, 8} {
			old, updated := blocks(random, page, width, share)
			a, b := pageAt(old, 0), pageAt(updated, 0)
			var got, want offsets
			assert.Equal(t, want[:compare(&want, a, b, width)], got[:comparePlainly(&got, a, b, width)])
		}
	}
}

const golden = "\x00\x01\x02" + "\x00\x00\x80" + "\xfe\x03\x00" + "\xff\x00\x04\x05" + "\xff\xac\x02\x06\x07"

func TestGoldenPatch(t *testing.T) {
	old, updated := make([]byte, 2400), make([]byte, 2400)
	for index, value := range map[int]uint16{0: 0x0201, 1: 0x8000, 256: 3, 512: 0x0504, 1068: 0x0706} {
		le.PutUint16(updated[2*index:], value)
	}
	patch, ok := Append(nil, old, updated, 2, len(golden))
	assert.True(t, ok)
	assert.Equal(t, golden, string(patch))
	require.NoError(t, Apply(old, []byte(golden), 2))
	assert.Equal(t, updated, old)
}

func TestOnePercentOfHalfWordsCostsUnder1Point6Percent(t *testing.T) {
	const size, changed = 1 << 20, 1 << 19 / 100
	random := rand.New(rand.NewPCG(2, 2))
	old, updated := make([]byte, size), make([]byte, size)
	for _, index := range random.Perm(size / 2)[:changed] {
		updated[2*index] = 1
	}
	patch, ok := Append(nil, old, updated, 2, size*16/1000)
	assert.True(t, ok)
	assert.Greater(t, len(patch), 3*changed)
}

func TestDenseBlockIsRefusedBeforeItIsEncodedOrReadToItsEnd(t *testing.T) {
	const size = 1 << 20
	old, err := unix.Mmap(-1, 0, size, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	defer func() { _ = unix.Munmap(old) }()
	require.NoError(t, unix.Mprotect(old[size/2:], unix.PROT_NONE))
	for _, width := range []int{1, 2, 4, 8} {
		room := make([]byte, size)
		_, ok := Append(room[:0], old, bytes.Repeat([]byte{1}, size), width, size/2)
		assert.False(t, ok)
		assert.Zero(t, bytes.Count(room[2*page:], []byte{1}))
	}
}

func TestOldMayBeOverwrittenMeanwhile(t *testing.T) {
	// The race detector does not watch mapped memory.
	old, err := unix.Mmap(-1, 0, 4*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	defer func() { _ = unix.Munmap(old) }()
	updated, done := bytes.Repeat([]byte{1}, len(old)), make(chan struct{})
	go func() {
		defer close(done)
		for range 20_000 {
			copy(old, updated)
			clear(old)
		}
	}()
	for range 50 {
		patch, ok := Append(nil, old, updated, 1, 2*len(old))
		assert.True(t, ok)
		assert.NoError(t, Apply(make([]byte, len(old)), patch, 1))
	}
	<-done
}

var badPatches = []string{
	"\x00", "\x00\x01", "\xff", "\xff\x80", "\xff\x00\x01", // cut short
	"\xff\x2d\x01\x02", "\xff\x2c\x01\x02\x00\x01\x02", // one element too far
	"\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01\x01\x02", // a gap of 2^64 - 1
	"\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01\x01\x02",
}

func TestBadInputIsRefused(t *testing.T) {
	block := make([]byte, 600)
	require.NoError(t, Apply(block, []byte("\xff\x2c\x01\x02"), 2))
	for _, patch := range badPatches {
		assert.ErrorIs(t, Apply(block, []byte(patch), 2), wire.ErrProtocol, "%x", patch)
	}
	for _, width := range []int{-2, 0, 3, 8, 12} {
		assert.ErrorIs(t, Apply(block[:12], nil, width), wire.ErrProtocol)
		_, ok := Append(nil, block[:12], block[:12], width, 100)
		assert.False(t, ok)
	}
	_, ok := Append(nil, block, block[:8], 2, 100)
	assert.False(t, ok)
}

func FuzzApply(f *testing.F) {
	for i, patch := range append(badPatches, golden, "") {
		f.Add([]byte(patch), uint16(1200), uint8(1))
		f.Add([]byte(patch), uint16(300), uint8(i))
	}
	f.Fuzz(func(t *testing.T, patch []byte, count uint16, shift uint8) {
		width := 1 << (shift % 4)
		block := make([]byte, int(count%5000)*width)
		if err := Apply(block, patch, width); err != nil {
			require.ErrorIs(t, err, wire.ErrProtocol)
		}
		checkPatch(t, make([]byte, len(block)), block, width)
	})
}

const benchmarkSize, blockSize = 256 << 20, 1 << 20

// againstMemcpy times f on each block of memory far larger than the caches, by turns with a copy.
// It reports the best round of each.
func againstMemcpy(b *testing.B, src []byte, f func(at int)) {
	dst := slices.Clone(src)
	copying, running := time.Hour, time.Hour
	for b.Loop() {
		start := time.Now()
		for at := 0; at < len(src); at += blockSize {
			copy(dst[at:][:blockSize], src[at:])
		}
		copied := time.Now()
		for at := 0; at < len(src); at += blockSize {
			f(at)
		}
		copying, running = min(copying, copied.Sub(start)), min(running, time.Since(copied))
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(len(src))/float64(running), "GB/s")
	b.ReportMetric(float64(copying)/float64(running), "x-memcpy")
}

func BenchmarkAppend(b *testing.B) {
	for _, c := range []struct {
		width int
		share float64
	}{{2, 0}, {2, 0.01}, {4, 0.01}, {2, 0.13}, {2, 1}} {
		b.Run(fmt.Sprintf("width=%d/changed=%g", c.width, c.share), func(b *testing.B) {
			old, updated := blocks(rand.New(rand.NewPCG(3, 3)), benchmarkSize, c.width, c.share)
			room := make([]byte, 0, blockSize)
			againstMemcpy(b, old, func(at int) {
				Append(room, old[at:][:blockSize], updated[at:][:blockSize], c.width, blockSize/2)
			})
		})
	}
}

func BenchmarkApply(b *testing.B) {
	old, updated := blocks(rand.New(rand.NewPCG(3, 3)), benchmarkSize, 2, 0.01)
	var patches [][]byte
	for at := 0; at < len(old); at += blockSize {
		patch, _ := Append(nil, old[at:][:blockSize], updated[at:][:blockSize], 2, blockSize)
		patches = append(patches, patch)
	}
	againstMemcpy(b, updated, func(at int) { require.NoError(b, Apply(old[at:][:blockSize], patches[at/blockSize], 2)) })
}
