package transport

import (
	"sync/atomic"
	"time"
)

// MaxHelp is how long a waiter watches for its own reply. Next to a longer round
// trip, being woken by a goroutine costs nothing.
const MaxHelp = 2 * time.Millisecond

// Adopter sees to a lone reply in case no waiter comes for it. Its timer is never
// stopped, so a busy connection pays for it once a millisecond and not once a job.
type Adopter struct {
	timer *time.Timer
	armed atomic.Bool
}

// NewAdopter returns an adopter that calls adopt.
func NewAdopter(adopt func()) *Adopter {
	a := new(Adopter)
	a.timer = time.AfterFunc(time.Hour, func() {
		a.armed.Store(false)
		adopt()
	})
	a.timer.Stop()
	return a
}

// Soon has adopt called within a millisecond.
func (a *Adopter) Soon() {
	if !a.armed.Swap(true) {
		a.timer.Reset(time.Millisecond)
	}
}
