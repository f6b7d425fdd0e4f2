package uncached

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monarch_rdma/internal/usermem"
)

func TestCopyEqualsTheBuiltIn(t *testing.T) {
	source := rand.NewChaCha8([32]byte{1})
	random, from := rand.New(source), make([]byte, 5*block)
	_, _ = source.Read(from)
	for range 2000 {
		got := bytes.Repeat([]byte{0xEE}, len(from))
		want := bytes.Clone(got)
		size := func() int { return max(random.IntN(5)*block+random.IntN(4*line)-2*line, 0) }
		at, room, part := random.IntN(2*line), size(), from[random.IntN(2*line):][:size()]
		require.Equal(t, copy(want[at:][:room], part), Copy(got[at:][:room], part, true))
		require.True(t, bytes.Equal(want, got), "%d bytes into %d at %d", len(part), room, at)
	}
}

func TestAFaultInTheMiddleIsCaught(t *testing.T) {
	holed, err := unix.Mmap(-1, 0, 4*block, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Munmap(holed)) }()
	require.NoError(t, unix.Mprotect(holed[2*block:3*block], unix.PROT_NONE))
	whole := make([]byte, len(holed))
	require.ErrorIs(t, usermem.Touch(holed, true, func() { Copy(holed, whole, true) }), usermem.ErrFault)
	require.ErrorIs(t, usermem.Touch(holed, false, func() { Copy(whole, holed, true) }), usermem.ErrFault)
}
