package inbox

import (
	"container/list"
	"time"

	"monarch_rdma/internal/wire"
)

// claimTime is how long something is kept for a waiter that has been woken for it.
const claimTime = 20 * time.Millisecond

// line is those who wait for a message, or for room. A waiter is only told, and then has to come
// for it. So one that gives up has taken nothing, and one that never comes costs the others
// claimTime. The box's lock guards it.
type line struct {
	waiters list.List // of func(wire.Status), oldest first
	woken   int       // how many are expected to come
	moved   bool      // one has come since the timer was set
	timer   *time.Timer
}

// due removes and returns the waiters to wake, given how much there is for them.
func (l *line) due(available int) (due []func(wire.Status)) {
	for ; l.woken < available && l.waiters.Len() > 0; l.woken++ {
		front := l.waiters.Front()
		due = append(due, l.waiters.Remove(front).(func(wire.Status)))
		front.Value = nil
	}
	return due
}

// remove reports whether a waiter was still in the line.
func (l *line) remove(place *list.Element) bool {
	waiting := place.Value != nil
	l.waiters.Remove(place)
	place.Value = nil
	return waiting
}

// came notes that a waiter has taken what it was woken for.
func (l *line) came() { l.woken, l.moved = max(l.woken-1, 0), true }
