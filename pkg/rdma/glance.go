package rdma

import (
	"sync/atomic"
	"time"
)

const (
	glanceSpell = 150 * time.Microsecond
	glanceSize  = 64 << 10
	maxSkipped  = 1024
)

// Glance is [Transfer.Poll] for a caller to whom sleeping is dear, such as an
// event loop. It waits 150 µs at most, and only for a small transfer whose owner
// tends to answer that soon.
func (t *Transfer) Glance() bool {
	t.mu.Lock()
	legs := t.legs
	t.mu.Unlock()
	if len(legs) == 1 && legs[0].job.Size <= glanceSize && legs[0].peer.glances.due() {
		legs[0].peer.glances.record(t.Poll(glanceSpell))
	}
	return t.Ended()
}

// backoff skips twice as many tries after each failure in a row. Threads that
// race in it only skip a few more or fewer.
type backoff struct{ span, left atomic.Int32 }

func (b *backoff) due() bool { return b.left.Load() <= 0 || b.left.Add(-1) < 0 }

func (b *backoff) record(success bool) {
	if success {
		b.span.Store(0)
		return
	}
	span := b.span.Load()
	b.left.Store(span)
	b.span.Store(min(2*span+1, maxSkipped))
}
