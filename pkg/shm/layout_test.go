package shm

import (
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
)

// Two releases may map the same pages, so the layout is part of protocol version 1.
func TestSharedLayoutMatchesVersion1(t *testing.T) {
	var e entry
	assert.Equal(t, []uintptr{0, 8, 16, 24, 40, 48, 64}, []uintptr{
		unsafe.Offsetof(e.id), unsafe.Offsetof(e.address), unsafe.Offsetof(e.size), unsafe.Offsetof(e.key), unsafe.Offsetof(e.access),
		unsafe.Offsetof(e.wantsHint), unsafe.Sizeof(e),
	})
	b := new(board)
	assert.Equal(t, []uintptr{0, 4096, 4, 4096, 65 * 4096}, []uintptr{
		unsafe.Offsetof(b.taken), unsafe.Offsetof(b.leases), unsafe.Offsetof(b.leases[0].slots), unsafe.Sizeof(lease{}), unsafe.Sizeof(*b),
	})
	n := &b.notes[0]
	assert.Equal(t, []uintptr{2048, 0, 8, 16, 32}, []uintptr{
		unsafe.Offsetof(b.notes), unsafe.Offsetof(n.began), unsafe.Offsetof(n.bytes), unsafe.Offsetof(n.kind), unsafe.Sizeof(*n),
	})
	assert.EqualValues(t, 16, unsafe.Offsetof(canary{}.scratch))
}

func TestBoardListsOnlyTheSlotsOfLiveLeases(t *testing.T) {
	b := new(board)
	first, second := b.take(), b.take()
	copy(b.leases[second].slots[:], []uint32{5, 9, 11})
	b.leases[second].count.Store(2)
	b.give(first)
	assert.Equal(t, []uint32{5, 9}, slices.Collect(b.slots))
	b.give(second)
	assert.Empty(t, slices.Collect(b.slots))
}
