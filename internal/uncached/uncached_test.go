package uncached

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monarch_rdma/internal/usermem"
)

// requireSupport lets the tests run the assembly on every processor that can, also where Copy would not choose it.
func requireSupport(t *testing.T) {
	if !supported {
		t.Skip("copying past the cache needs an x86 processor with AVX2")
	}
}

func TestCopyEqualsTheBuiltIn(t *testing.T) {
	t.Run("as chosen here", func(t *testing.T) {
		requireEqualsTheBuiltIn(t, func(to, from []byte) int { return Copy(to, from, true) })
	})
	t.Run("past the cache", func(t *testing.T) {
		requireSupport(t)
		requireEqualsTheBuiltIn(t, copyPastCache)
	})
}

func requireEqualsTheBuiltIn(t *testing.T, ours func(to, from []byte) int) {
	source := rand.NewChaCha8([32]byte{1})
	random, from := rand.New(source), make([]byte, 5*block)
	_, _ = source.Read(from)
	for range 2000 {
		got := bytes.Repeat([]byte{0xEE}, len(from))
		want := bytes.Clone(got)
		size := func() int { return max(random.IntN(5)*block+random.IntN(4*line)-2*line, 0) }
		at, room, part := random.IntN(2*line), size(), from[random.IntN(2*line):][:size()]
		require.Equal(t, copy(want[at:][:room], part), ours(got[at:][:room], part))
		require.True(t, bytes.Equal(want, got), "%d bytes into %d at %d", len(part), room, at)
	}
}

func TestAFaultInTheMiddleIsCaught(t *testing.T) {
	requireSupport(t)
	holed, err := unix.Mmap(-1, 0, 4*block, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Munmap(holed)) }()
	require.NoError(t, unix.Mprotect(holed[2*block:3*block], unix.PROT_NONE))
	whole := make([]byte, len(holed))
	require.ErrorIs(t, usermem.Touch(holed, true, func() { copyPastCache(holed, whole) }), usermem.ErrFault)
	require.ErrorIs(t, usermem.Touch(holed, false, func() { copyPastCache(whole, holed) }), usermem.ErrFault)
}
