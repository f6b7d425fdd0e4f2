package session

import (
	"cmp"
	"slices"

	"monarch_rdma/internal/region"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// markAliases sets Aliased on the entries whose extents in memory overlap, so that holders
// write them in order. Only the owner can tell, since they may be in different buffers.
func markAliases(entries []wire.Entry, buffers map[wire.BufferID]*region.Region) {
	type extent struct {
		low, high int64
		entry     *wire.Entry
	}
	extents := make([]extent, 0, len(entries))
	for i := range entries {
		e := &entries[i]
		e.Aliased = false
		if s := &e.Shards[0]; !s.Empty() {
			start := int64(transport.AddressOf(buffers[s.Buffer.ID].Data)) + int64(s.Buffer.Offset)
			view := stride.View{Offset: s.Offset, Strides: s.Strides}
			low, high, _ := view.Bounds(s.Shape, e.ItemSize)
			extents = append(extents, extent{start + low, start + high, e})
		}
	}
	slices.SortFunc(extents, func(a, b extent) int { return cmp.Compare(a.low, b.low) })
	var furthest extent
	for _, next := range extents {
		if next.low < furthest.high {
			next.entry.Aliased, furthest.entry.Aliased = true, true
		}
		if next.high > furthest.high {
			furthest = next
		}
	}
}
