package rdma

import (
	"fmt"

	"github.com/tidwall/btree"

	"monarch_rdma/internal/transport"
)

// span is a half-open range of local addresses.
type span struct{ start, end uintptr }

func spanOf(b []byte) span {
	start := transport.AddressOf(b)
	return span{start, start + uintptr(len(b))}
}

func (s span) overlaps(other span) bool { return s.start < other.end && other.start < s.end }

func (s span) String() string { return fmt.Sprintf("[%#x, %#x)", s.start, s.end) }

// spanSet holds spans of which none contains another, so that they are in the
// same order by either end. It maps each end to its start.
type spanSet struct{ byEnd btree.Map[uintptr, uintptr] }

// firstEndingAfter returns the first span with an end above the address.
func (set *spanSet) firstEndingAfter(address uintptr) (found span, ok bool) {
	set.byEnd.Ascend(address+1, func(end, start uintptr) bool {
		found, ok = span{start, end}, true
		return false
	})
	return found, ok
}

func (set *spanSet) overlap(s span) (span, bool) {
	first, ok := set.firstEndingAfter(s.start)
	return first, ok && first.overlaps(s)
}

// cover adds s, leaving out whichever spans then lie within another.
func (set *spanSet) cover(s span) {
	if outer, ok := set.firstEndingAfter(s.end - 1); ok && outer.start <= s.start {
		return
	}
	for {
		var inner span
		set.byEnd.Descend(s.end, func(end, start uintptr) bool {
			inner = span{start, end}
			return false
		})
		if inner.end == 0 || inner.start < s.start {
			break
		}
		set.byEnd.Delete(inner.end)
	}
	set.byEnd.Set(s.end, s.start)
}

// claims is the local memory that an action reads and writes. Reading claims
// may overlap each other, and no others may. Each costs O(log n), amortised.
type claims struct {
	reading spanSet
	// writing takes spans that overlap for equal, so that one descent both
	// adds a claim and finds what it would race with.
	writing *btree.BTreeG[span]
}

func newClaims() claims {
	before := func(a, b span) bool { return a.end <= b.start }
	return claims{writing: btree.NewBTreeGOptions(before, btree.Options{NoLocks: true})}
}

// claim adds a span, or leaves the claims as they were and returns the race.
func (c *claims) claim(s span, writing bool) error {
	if s.start == s.end {
		return nil
	}
	if !writing {
		if other, ok := c.writing.Get(s); ok {
			return race(s, writing, other, true)
		}
		c.reading.cover(s)
		return nil
	}
	if other, ok := c.reading.overlap(s); ok {
		return race(s, writing, other, false)
	}
	if other, replaced := c.writing.Set(s); replaced {
		c.writing.Set(other)
		return race(s, writing, other, true)
	}
	return nil
}

func race(s span, writing bool, other span, otherWriting bool) error {
	verb := map[bool]string{false: "reads", true: "writes"}
	return invalid("data race: this operation %s local memory %v, which overlaps %v that an earlier one %s",
		verb[writing], s, other, verb[otherWriting])
}
