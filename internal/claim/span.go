package claim

import (
	"fmt"

	"github.com/tidwall/btree"

	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
)

// Span is a half-open range of local addresses.
type Span struct{ start, end uintptr }

// Of returns the addresses of b.
func Of(b []byte) Span {
	start := transport.AddressOf(b)
	return Span{start, start + uintptr(len(b))}
}

// Overlaps reports whether the spans have a byte in common.
func (s Span) Overlaps(other Span) bool { return s.start < other.end && other.start < s.end }

// Footprint returns the span in the form that strided memory has.
func (s Span) Footprint() stride.Footprint { return stride.Span(int64(s.start), int64(s.end)) }

func (s Span) String() string { return fmt.Sprintf("[%#x, %#x)", s.start, s.end) }

// spanSet holds spans of which none contains another, so that they are in the
// same order by either end. It maps each end to its start.
type spanSet struct{ byEnd btree.Map[uintptr, uintptr] }

// firstEndingAfter returns the first span with an end above the address.
func (set *spanSet) firstEndingAfter(address uintptr) (found Span, ok bool) {
	set.byEnd.Ascend(address+1, func(end, start uintptr) bool {
		found, ok = Span{start, end}, true
		return false
	})
	return found, ok
}

func (set *spanSet) overlap(s Span) (Span, bool) {
	first, ok := set.firstEndingAfter(s.start)
	return first, ok && first.Overlaps(s)
}

// cover adds s, leaving out whichever spans then lie within another.
func (set *spanSet) cover(s Span) {
	if outer, ok := set.firstEndingAfter(s.end - 1); ok && outer.start <= s.start {
		return
	}
	for {
		var inner Span
		set.byEnd.Descend(s.end, func(end, start uintptr) bool {
			inner = Span{start, end}
			return false
		})
		if inner.end == 0 || inner.start < s.start {
			break
		}
		set.byEnd.Delete(inner.end)
	}
	set.byEnd.Set(s.end, s.start)
}
