package transport

import (
	"sync/atomic"
	"time"
)

// MaxHelp is how long a waiter watches for its own reply. After a round trip that long,
// being woken by a goroutine adds little.
const MaxHelp = 2 * time.Millisecond

// Backstop makes sure that a reply which was left for a waiter is read even if no waiter comes.
// Its timer is never stopped, so a busy connection sets it once a millisecond and not once a job.
type Backstop struct {
	timer *time.Timer
	armed atomic.Bool
}

// NewBackstop returns a backstop that calls collect, perhaps when nothing is left to collect.
func NewBackstop(collect func()) *Backstop {
	b := new(Backstop)
	b.timer = time.AfterFunc(time.Hour, func() {
		b.armed.Store(false)
		collect()
	})
	b.timer.Stop()
	return b
}

// Arm has collect called within a millisecond.
func (b *Backstop) Arm() {
	if !b.armed.Swap(true) {
		b.timer.Reset(time.Millisecond)
	}
}
