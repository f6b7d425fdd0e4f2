package counter

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/region"
	"monarch_rdma/internal/wire"
)

func newSignal(t *testing.T) (*Server, wire.Range) {
	regions := region.NewTable()
	r, err := regions.Expose(NewWord(), nil, wire.Countable, 0, nil)
	require.NoError(t, err)
	return NewServer(regions), wire.Range{ID: r.ID, Key: r.Key, Size: WordSize}
}

func TestEachWaiterWakesAtItsOwnValueUnlessCancelled(t *testing.T) {
	const count = 1000
	s, signal := newSignal(t)
	wokenAt, cancels := make([]int64, count), make([]func() bool, count)
	for _, i := range rand.Perm(count) {
		cancels[i] = s.Watch(&signal, int64(i+1), func(value int64, _ wire.Status) { wokenAt[i] += value })
	}
	for i := 0; i < count; i += 3 {
		require.True(t, cancels[i]())
	}
	for range count {
		s.Apply(&wire.Atomic{Word: signal, Operand: 1})
	}
	for i, value := range wokenAt {
		want := int64(i + 1)
		if i%3 == 0 {
			want = 0
		}
		require.Equal(t, want, value)
		require.False(t, cancels[i]())
	}
	require.Empty(t, s.waiters)
}

func TestSignalLeavesAloneTheWaitersThatAreNotDue(t *testing.T) {
	s, signal := newSignal(t)
	woken := 0
	for i := range 1000 {
		s.Watch(&signal, int64(10+i), func(int64, wire.Status) { woken++ })
	}
	// With all but the next waiter hidden, a look at any other one panics.
	all := *s.waiters[signal.ID]
	hidden := slices.Clone(all)
	clear(all[1:])
	require.NotPanics(t, func() { s.Apply(&wire.Atomic{Word: signal, Operand: 9}) })
	copy(all, hidden)
	s.Apply(&wire.Atomic{Word: signal, Operand: 1})
	require.Equal(t, 1, woken)
}
