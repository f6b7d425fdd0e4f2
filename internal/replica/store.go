package replica

import (
	"cmp"
	"slices"

	"monarch_rdma/internal/elements"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// held is the version that a store's bytes are.
type held struct {
	valid  bool
	number int64
	// partly is set once some tensor is stale. The rest are still that version's.
	partly bool
	// stamps has one for each rank. It is nil if the version is of owners that are no longer followed.
	stamps []wire.Stamp
}

func (h *held) is(stamps []wire.Stamp) bool {
	return h.valid && stamps != nil && slices.Equal(h.stamps, stamps)
}

// store is memory that a plan fills: the state, or the spare memory of a fetch.
type store struct {
	where int // inState or inSpare
	// memories has one for each tensor of the state, or the spare's only one.
	memories []session.Memory
	// stale marks the tensors that have been changed or moved since they were filled.
	stale   []bool
	held    held     // changed under Replica.mu
	exposed *exposed // nil unless it has been offered
}

func (s *store) indexOf(m *move) int {
	if s.where == inSpare {
		return 0
	}
	return m.Target
}

func (s *store) memoryOf(m *move) session.Memory { return s.memories[s.indexOf(m)] }

func (s *store) viewAt(m *move, view stride.View, itemSize int64) elements.View {
	memory := s.memoryOf(m)
	return elements.View{
		Memory: memory.Bytes, GPU: memory.Backing.Device(), Offset: view.Offset, Strides: view.Strides, ItemSize: itemSize, Type: m.casts.to,
	}
}

// view returns a block's elements there.
func (s *store) view(b *block) elements.View { return s.viewAt(b.move, b.view(s.where), b.toSize) }

// holds reports whether all of it is that version.
func (s *store) holds(stamps []wire.Stamp) bool {
	return s.held.is(stamps) && !slices.Contains(s.stale, true)
}

// spreadStale marks every tensor that may share memory with a stale one.
func (s *store) spreadStale() {
	if !slices.Contains(s.stale, true) {
		return
	}
	start := func(i int) uintptr { return transport.AddressOf(s.memories[i].Bytes) }
	order := make([]int, len(s.memories))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(start(a), start(b)) })
	for len(order) > 0 {
		count, end, stale := 0, start(order[0])+1, false
		for ; count < len(order) && start(order[count]) < end; count++ {
			i := order[count]
			end, stale = max(end, start(i)+uintptr(len(s.memories[i].Bytes))), stale || s.stale[i]
		}
		for _, i := range order[:count] {
			s.stale[i] = stale
		}
		order = order[count:]
	}
}

// needs returns whether a move has to be made for the store to hold that version.
func (s *store) needs(p *plan, stamps []wire.Stamp) func(*move) bool {
	if !s.held.is(stamps) || len(p.waves) > 1 && !s.holds(stamps) {
		return func(*move) bool { return true }
	}
	return func(m *move) bool { return s.stale[s.indexOf(m)] }
}

// dense returns a block's elements as they travel.
func (b *block) dense(bytes []byte) elements.View {
	return elements.Dense(bytes, b.shape, b.viaSize, b.casts.via)
}

func (b *block) copy(to, from elements.View) error {
	return (&elements.Job{Shape: b.shape, To: to, From: from}).Copy()
}

// inPlace returns a block's bytes in a store, if they lie there just as they travel.
func (s *store) inPlace(b *block) ([]byte, bool) {
	if b.casts.via != b.casts.to {
		return nil, false
	}
	view := s.view(b)
	return view.Contiguous(b.shape)
}
