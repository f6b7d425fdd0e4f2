package elements

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monarch_rdma/internal/cast"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/transport"
)

func noise(random *rand.Rand, size int64) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32()), byte(random.Uint32())}).Read(b)
	return b
}

// randomView is dense, or has its dimensions permuted, spaced, reversed and, in a source, repeated.
func randomView(random *rand.Rand, shape []int64, itemSize int64, t cast.Type, source bool) View {
	v := Dense(nil, shape, itemSize, t)
	v.Offset = random.Int64N(4)
	size := (&Job{Shape: shape, To: v}).size()
	if size > 0 && random.IntN(3) > 0 {
		size = itemSize
		for _, d := range random.Perm(len(shape)) {
			v.Strides[d] = size + random.Int64N(4)/3*itemSize
			size = v.Strides[d] * shape[d]
			switch choice := random.IntN(8); {
			case choice == 0:
				v.Offset, v.Strides[d] = v.Offset+size-v.Strides[d], -v.Strides[d]
			case choice == 1 && source:
				v.Strides[d] = 0
			}
		}
	}
	v.Memory = noise(random, size+8)
	return v
}

func randomJob(random *rand.Rand, shape []int64) Job {
	to, from := cast.Type(random.IntN(5)), cast.Type(random.IntN(5))
	toSize, fromSize := to.Size(), from.Size()
	if to == cast.None || from == cast.None {
		toSize = max(toSize, fromSize, 1+random.Int64N(2))
		fromSize = toSize
	}
	return Job{shape, randomView(random, shape, toSize, to, false), randomView(random, shape, fromSize, from, true)}
}

// expected returns the destination's whole memory after a copy of one element at a time.
func expected(j Job) []byte {
	want := slices.Clone(j.To.Memory)
	var walk func(d int, to, from int64)
	walk = func(d int, to, from int64) {
		if d == len(j.Shape) {
			cast.Slice(want[to:][:j.To.ItemSize], j.To.Type, j.From.Memory[from:][:j.From.ItemSize], j.From.Type)
			return
		}
		for i := range j.Shape[d] {
			walk(d+1, to+i*j.To.Strides[d], from+i*j.From.Strides[d])
		}
	}
	walk(0, j.To.Offset, j.From.Offset)
	return want
}

func TestCopyWritesEachElementAndNothingElse(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for round := range 1000 {
		shape := make([]int64, random.IntN(5))
		for d := range shape {
			shape[d] = (random.Int64N(24) + 3) / 4
		}
		if round%250 == 0 {
			shape = []int64{3, 170, 150} // more than the scratch memory
		}
		j := randomJob(random, shape)
		want := expected(j)
		require.NoError(t, j.Copy())
		require.True(t, bytes.Equal(want, j.To.Memory), "round %d", round)
	}
}

func flatJob(dst, src []byte) Job {
	shape := []int64{int64(len(src))}
	return Job{shape, Dense(dst, shape, 1, cast.None), Dense(src, shape, 1, cast.None)}
}

func TestCopyAllDoesLongAndShortJobs(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	var jobs []Job
	for i := range int64(3000) {
		jobs = append(jobs, randomJob(random, []int64{i % 3, 5}))
	}
	wants := make([][]byte, len(jobs))
	for i, j := range jobs {
		wants[i] = expected(j)
	}
	add := func(at int, j Job, want []byte) {
		jobs, wants = slices.Insert(jobs, at, j), slices.Insert(wants, at, want)
	}
	for _, at := range []int{0, 1500, 3002} {
		shape := []int64{pieceSize / 4 / 1024, 1025}
		j := Job{shape, randomView(random, shape, 2, cast.BFloat16, false), randomView(random, shape, 4, cast.Float32, true)}
		alone := j
		alone.To.Memory = slices.Clone(j.To.Memory)
		require.NoError(t, alone.Copy())
		add(at, j, alone.To.Memory)
	}
	src := noise(random, pieceSize+3)
	add(1, flatJob(make([]byte, len(src)), src), src)
	add(9, Job{nil, Dense(make([]byte, len(src)), nil, pieceSize+3, cast.None), Dense(src, nil, pieceSize+3, cast.None)}, src)

	require.NoError(t, CopyAll(t.Context(), jobs))
	for i, j := range jobs {
		require.True(t, bytes.Equal(wants[i], j.To.Memory), "job %d", i)
	}
	require.NoError(t, CopyAll(t.Context(), nil))
}

func TestCopyAllStopsWithinAPiece(t *testing.T) {
	defer func(cores int) { transport.Cores = cores }(transport.Cores)
	transport.Cores = 2
	const pieces = 64
	dst, src := mapped(t, pieces*pieceSize), bytes.Repeat([]byte{1}, pieceSize)
	shape := []int64{pieces, pieceSize}
	j := Job{shape, Dense(dst, shape, 1, cast.None), View{Memory: src, Strides: []int64{0, 1}, ItemSize: 1}}
	cause := errors.New("enough")
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(cause)
	require.ErrorIs(t, CopyAll(ctx, []Job{j}), cause)
	assert.Zero(t, dst[0])

	require.ErrorIs(t, CopyAll(&endsLater{Context: ctx, looks: 3}, []Job{j}), cause)
	copied := 0
	for i := range pieces {
		require.Equal(t, dst[i*pieceSize], dst[(i+1)*pieceSize-1], "piece %d", i)
		copied += int(dst[i*pieceSize])
	}
	assert.Equal(t, 3, copied)
}

// endsLater hides the end of its context from the first few who look.
type endsLater struct {
	context.Context
	looks  int64
	looked atomic.Int64
}

func (c *endsLater) Err() error {
	if c.looked.Add(1) <= c.looks {
		return nil
	}
	return c.Context.Err()
}

func mapped(t *testing.T, size int) []byte {
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Munmap(b) })
	return b
}

func TestBadMemoryIsAnError(t *testing.T) {
	page := os.Getpagesize()
	for hole := range 3 {
		good, bad := mapped(t, 3*page), mapped(t, 3*page)
		require.NoError(t, unix.Mprotect(bad[hole*page:][:page], unix.PROT_NONE))
		for _, step := range []int64{4, 8} {
			shape := []int64{int64(3*page) / step}
			for _, other := range []cast.Type{cast.Float32, cast.BFloat16, cast.Float16} {
				a, b := Dense(good, shape, other.Size(), other), View{Memory: bad, Strides: []int64{step}, ItemSize: 4, Type: cast.Float32}
				for _, j := range []Job{{shape, a, b}, {shape, b, a}} {
					assert.ErrorIs(t, j.Copy(), transport.ErrLocalMemory)
					assert.ErrorIs(t, CopyAll(t.Context(), []Job{j}), transport.ErrLocalMemory)
				}
			}
		}
	}
}

func TestElementsThatDoNotFitTheirTypesAreRefused(t *testing.T) {
	view := func(size int64, t cast.Type) View { return Dense(make([]byte, 8), nil, size, t) }
	for _, j := range []Job{
		{nil, view(2, cast.None), view(4, cast.Float32)},
		{nil, view(2, cast.Float64), view(4, cast.Float32)},
		{nil, view(0, 9), view(4, cast.Float32)},
	} {
		assert.ErrorIs(t, j.Copy(), fault.Invalid)
		assert.ErrorIs(t, CopyAll(t.Context(), []Job{j}), fault.Invalid)
	}
}

func TestContiguousMeansRowMajorWithNoGaps(t *testing.T) {
	v := View{Memory: []byte("0123456789"), Offset: 1, Strides: []int64{4, 99, 2}, ItemSize: 2}
	got, ok := v.Contiguous([]int64{2, 1, 2})
	assert.True(t, ok)
	assert.Equal(t, "12345678", string(got))
	_, ok = v.Contiguous([]int64{2, 1, 1})
	assert.False(t, ok)
	got, ok = v.Contiguous([]int64{2, 0, 1})
	assert.True(t, ok)
	assert.Empty(t, got)
}
