package spin

import "sync/atomic"

const maxSkipped = 1024

// Backoff decides whether a short wait is worth trying: it skips twice as many tries after
// each failure in a row. Threads that race in it only skip a few more or fewer.
type Backoff struct{ span, left atomic.Int32 }

// Due reports whether to try now. If not, it counts this try as skipped.
func (b *Backoff) Due() bool { return b.left.Load() <= 0 || b.left.Add(-1) < 0 }

// Record notes how a try went.
func (b *Backoff) Record(success bool) {
	if success {
		b.span.Store(0)
		return
	}
	span := b.span.Load()
	b.left.Store(span)
	b.span.Store(min(2*span+1, maxSkipped))
}
