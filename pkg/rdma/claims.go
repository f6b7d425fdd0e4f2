package rdma

import (
	"cmp"
	"fmt"

	"github.com/tidwall/btree"

	"monarch_rdma/internal/stride"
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
	// strided has the claims with gaps, by their cluster's end.
	strided btree.Map[uintptr, cluster]
	// first makes the first operation's claims, which matter only once there is a second.
	first func()
}

// cluster is strided claims whose bounds overlap, which are compared one by one.
type cluster struct {
	span
	all []stridedClaim
}

// clusters returns those that overlap the span.
func (c *claims) clusters(s span) (found []cluster) {
	c.strided.Ascend(s.start+1, func(_ uintptr, k cluster) bool {
		if k.overlaps(s) {
			found = append(found, k)
		}
		return k.end < s.end
	})
	return found
}

func (c *claims) addStrided(claim stridedClaim) {
	joined := cluster{boundsOf(claim.Footprint), []stridedClaim{claim}}
	for _, k := range c.clusters(joined.span) {
		if c.strided.Delete(k.end); len(k.all) < len(joined.all) {
			k, joined = joined, k
		}
		joined = cluster{span{min(k.start, joined.start), max(k.end, joined.end)}, append(k.all, joined.all...)}
	}
	c.strided.Set(joined.end, joined)
}

type stridedClaim struct {
	stride.Footprint
	writing bool
}

func (s span) footprint() stride.Footprint { return stride.Span(int64(s.start), int64(s.end)) }

func boundsOf(f stride.Footprint) span { return span{uintptr(f.Start), uintptr(f.End)} }

func newClaims() claims {
	before := func(a, b span) bool { return a.end <= b.start }
	return claims{writing: btree.NewBTreeGOptions(before, btree.Options{NoLocks: true})}
}

// claim adds a span, or leaves the claims as they were and returns the race.
func (c *claims) claim(s span, writing bool) error {
	if s.start == s.end {
		return nil
	}
	c.catchUp()
	if c.strided.Len() > 0 {
		if err := c.checkStrided(s.footprint(), writing); err != nil {
			return err
		}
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

func (c *claims) checkStrided(f stride.Footprint, writing bool) error {
	for _, k := range c.clusters(boundsOf(f)) {
		for _, other := range k.all {
			if (writing || other.writing) && f.Intersects(other.Footprint) {
				return race(boundsOf(f), writing, boundsOf(other.Footprint), other.writing)
			}
		}
	}
	return nil
}

// check returns the race that a claim would have, without making it.
func (c *claims) check(f stride.Footprint, writing bool) (err error) {
	bounds := boundsOf(f)
	meet := func(other span, otherWriting bool) (goOn bool) {
		if f.Intersects(other.footprint()) {
			err = race(bounds, writing, other, otherWriting)
		}
		return err == nil && other.start < bounds.end
	}
	c.writing.Ascend(span{bounds.start, bounds.start + 1}, func(other span) bool { return meet(other, true) })
	if writing && err == nil {
		c.reading.byEnd.Ascend(bounds.start+1, func(end, start uintptr) bool { return meet(span{start, end}, false) })
	}
	return cmp.Or(err, c.checkStrided(f, writing))
}

// claimLazily is claimAll, but leaves the work for later if there is nothing to race with.
func (c *claims) claimLazily(parts func() []stride.Footprint, writing bool) error {
	if c.catchUp(); c.writing.Len()+c.reading.byEnd.Len()+c.strided.Len() > 0 {
		return c.claimAll(parts(), writing)
	}
	c.first = func() { _ = c.claimAll(parts(), writing) }
	return nil
}

func (c *claims) catchUp() {
	if first := c.first; first != nil {
		c.first = nil
		first()
	}
}

// claimAll is claim for all the parts of one operation, which do not race with each other.
func (c *claims) claimAll(parts []stride.Footprint, writing bool) error {
	for _, f := range parts {
		if err := c.check(f, writing); err != nil {
			return err
		}
	}
	for _, f := range parts {
		switch {
		case !f.Contiguous():
			c.addStrided(stridedClaim{f, writing})
		case writing:
			c.writing.Set(boundsOf(f))
		default:
			c.reading.cover(boundsOf(f))
		}
	}
	return nil
}

func race(s span, writing bool, other span, otherWriting bool) error {
	verb := map[bool]string{false: "reads", true: "writes"}
	return invalid("data race: this operation %s local memory %v, which overlaps %v that an earlier one %s",
		verb[writing], s, other, verb[otherWriting])
}
