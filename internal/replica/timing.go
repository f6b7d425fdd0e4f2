package replica

import "time"

const (
	// fastRate, in bytes a second, is a plain read that finding and applying patches will not beat.
	fastRate = 8e9
	// A first fill also connects and touches new pages, which can make it coldFactor times slower.
	// That matters only if it has still gone above nearRate.
	coldFactor, nearRate = 3, 1e9
	// tooShort is a fill whose time says more of the machine's load than of its route.
	tooShort = 20 * time.Millisecond
	// retryAfter is how many fills go without patches before those get another try.
	retryAfter = 32
)

// timing decides whether patches are quicker than a plain read, by how long each took last.
type timing struct {
	plain, patched time.Duration // zero until there has been one
	sincePatched   int
	warm           bool // plain is not that of the first fill
}

func (t *timing) note(took time.Duration, patched bool) {
	if patched {
		t.patched, t.sincePatched = took, 0
	} else {
		t.plain, t.sincePatched, t.warm = took, t.sincePatched+1, t.plain > 0
	}
}

func (t *timing) wantsPatches(size int64) bool {
	if t.plain < tooShort {
		return true
	}
	rate := float64(size) / t.plain.Seconds()
	if !t.warm && rate > nearRate && t.patched > t.plain/coldFactor {
		return false
	}
	return rate < fastRate && (t.patched < t.plain || t.sincePatched >= retryAfter)
}
