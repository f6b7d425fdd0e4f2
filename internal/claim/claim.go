// Package claim finds data races in local memory among the operations of one batch, which
// run in no particular order. Each operation claims the bytes that it reads or writes.
package claim

import (
	"cmp"

	"github.com/tidwall/btree"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/stride"
)

// Set is the local memory that a batch reads and writes. Claims for reading may overlap
// each other, and no others may. Each costs O(log n), amortised.
type Set struct {
	reading spanSet
	// writing takes spans that overlap for equal, so that one descent both
	// adds a claim and finds what it would race with.
	writing *btree.BTreeG[Span]
	// strided has the claims with gaps, by their cluster's end.
	strided btree.Map[uintptr, cluster]
	// first makes the first operation's claims, which matter only once there is a second.
	first func()
}

// cluster is strided claims whose bounds overlap, which are compared one by one.
type cluster struct {
	Span
	all []stridedClaim
}

// clusters returns those that overlap the span.
func (c *Set) clusters(s Span) (found []cluster) {
	c.strided.Ascend(s.start+1, func(_ uintptr, k cluster) bool {
		if k.Overlaps(s) {
			found = append(found, k)
		}
		return k.end < s.end
	})
	return found
}

func (c *Set) addStrided(claim stridedClaim) {
	joined := cluster{boundsOf(claim.Footprint), []stridedClaim{claim}}
	for _, k := range c.clusters(joined.Span) {
		if c.strided.Delete(k.end); len(k.all) < len(joined.all) {
			k, joined = joined, k
		}
		joined = cluster{Span{min(k.start, joined.start), max(k.end, joined.end)}, append(k.all, joined.all...)}
	}
	c.strided.Set(joined.end, joined)
}

type stridedClaim struct {
	stride.Footprint
	writing bool
}

func boundsOf(f stride.Footprint) Span { return Span{uintptr(f.Start), uintptr(f.End)} }

// NewSet returns an empty set.
func NewSet() Set {
	before := func(a, b Span) bool { return a.end <= b.start }
	return Set{writing: btree.NewBTreeGOptions(before, btree.Options{NoLocks: true})}
}

// Claim adds a span, or leaves the claims as they were and returns the race.
func (c *Set) Claim(s Span, writing bool) error {
	if s.start == s.end {
		return nil
	}
	c.catchUp()
	if c.strided.Len() > 0 {
		if err := c.checkStrided(s.Footprint(), writing); err != nil {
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

func (c *Set) checkStrided(f stride.Footprint, writing bool) error {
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
func (c *Set) check(f stride.Footprint, writing bool) (err error) {
	bounds := boundsOf(f)
	meet := func(other Span, otherWriting bool) (goOn bool) {
		if f.Intersects(other.Footprint()) {
			err = race(bounds, writing, other, otherWriting)
		}
		return err == nil && other.start < bounds.end
	}
	c.writing.Ascend(Span{bounds.start, bounds.start + 1}, func(other Span) bool { return meet(other, true) })
	if writing && err == nil {
		c.reading.byEnd.Ascend(bounds.start+1, func(end, start uintptr) bool { return meet(Span{start, end}, false) })
	}
	return cmp.Or(err, c.checkStrided(f, writing))
}

// ClaimLazily is ClaimAll, but leaves the work for later if there is nothing to race with.
func (c *Set) ClaimLazily(parts func() []stride.Footprint, writing bool) error {
	if c.catchUp(); c.writing.Len()+c.reading.byEnd.Len()+c.strided.Len() > 0 {
		return c.ClaimAll(parts(), writing)
	}
	c.first = func() { _ = c.ClaimAll(parts(), writing) }
	return nil
}

func (c *Set) catchUp() {
	if first := c.first; first != nil {
		c.first = nil
		first()
	}
}

// ClaimAll is Claim for all the parts of one operation, which do not race with each other.
func (c *Set) ClaimAll(parts []stride.Footprint, writing bool) error {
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

func race(s Span, writing bool, other Span, otherWriting bool) error {
	verb := map[bool]string{false: "reads", true: "writes"}
	return fault.Errorf(fault.Invalid, "data race: this operation %s local memory %v, which overlaps %v that an earlier one %s",
		verb[writing], s, other, verb[otherWriting])
}
