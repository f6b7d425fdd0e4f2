package verbs

import (
	"math/bits"
	"slices"

	"monarch_rdma/internal/transport"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

// Long memory is registered a window at a time, on both sides. So it fits a device's
// max_mr_size, many threads can share the work, and only the windows in use are pinned.
const minWindow, maxWindow = 1 << 20, 1 << 30

// span is a part of a buffer or an allocation.
type span struct{ offset, size uint64 }

// windowFor leaves room for an owner whose device takes less than this one.
func windowFor(d *ibv.Device) uint64 {
	return 1 << (bits.Len64(max(d.MaxRegion()/8, minWindow)) - 1)
}

// validWindow bounds how many registrations of one buffer a holder can ask for.
func validWindow(offset, size uint64) bool {
	return size >= minWindow && bits.OnesCount64(size) == 1 && offset%size == 0
}

// windowAt returns the window that has an offset, in memory of that total size.
func windowAt(offset, window, total uint64) span {
	offset &^= window - 1
	return span{offset, min(window, total-offset)}
}

// ByWindow returns operations as ones that each lie in one window, here and at the owner.
func (h *Host) ByWindow(ops []transport.Op) []transport.Op {
	first := 0
	for first < len(ops) && h.inFirstWindow(&ops[first]) == ops[first].Remote.Size {
		first++
	}
	if first == len(ops) {
		return ops
	}
	parts := slices.Clone(ops[:first])
	for _, op := range ops[first:] {
		for size := h.inFirstWindow(&op); size < op.Remote.Size; size = h.inFirstWindow(&op) {
			part := op
			part.Remote.Size, part.Local = size, op.Local[:size]
			parts, op = append(parts, part), op.After(size)
		}
		parts = append(parts, op)
	}
	return parts
}

// inFirstWindow returns how many of an operation's bytes come before the end of a window.
func (h *Host) inFirstWindow(op *transport.Op) uint64 {
	size := op.Remote.Size
	if op.Remote.Offset+size < size { // forged, and refused whole
		return size
	}
	size = min(size, h.window-op.Remote.Offset&(h.window-1))
	if b := op.Backing; b != nil && b.Size > h.window {
		size = min(size, h.window-uint64(transport.AddressOf(op.Local)-b.Address)&(h.window-1))
	}
	return size
}
