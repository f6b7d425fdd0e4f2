package inbox

import (
	"bytes"
	"math"
	"sync"
	"time"

	"monarch_rdma/internal/wire"
)

// Capacity is how many messages an inbox holds.
const Capacity = 1024

// Box is one inbox, in its owner.
type Box struct {
	key wire.Key

	mu                 sync.Mutex
	messages           [][]byte
	receivers, senders line
	dropped            bool
}

// put adds a copy of a message. Room that has been promised is kept for the senders that
// have waited, so that a quick one cannot starve them.
func (b *Box) put(message []byte, waited bool) wire.Status {
	b.mu.Lock()
	defer b.unlockAndWake()
	switch room := Capacity - len(b.messages); {
	case b.dropped:
		return wire.Unknown
	case room == 0, !waited && room <= b.senders.woken:
		return wire.Full
	case waited:
		b.senders.came()
	}
	b.messages = append(b.messages, bytes.Clone(message))
	return wire.OK
}

// Take removes the oldest message, if there is one.
func (b *Box) Take() (message []byte, ok bool) {
	b.mu.Lock()
	defer b.unlockAndWake()
	if len(b.messages) == 0 {
		return nil, false
	}
	message, b.messages[0] = b.messages[0], nil
	b.messages = b.messages[1:]
	b.receivers.came()
	return message, true
}

// WatchMessages has wake called once, perhaps now, when there is a message to take or the inbox
// is dropped; unless cancel comes first and says so. wake must not block.
func (b *Box) WatchMessages(wake func(wire.Status)) (cancel func() bool) {
	return b.watch(&b.receivers, wake)
}

func (b *Box) watch(l *line, wake func(wire.Status)) (cancel func() bool) {
	b.mu.Lock()
	defer b.unlockAndWake()
	place := l.waiters.PushBack(wake)
	return func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		return l.remove(place)
	}
}

func (b *Box) drop() {
	b.mu.Lock()
	defer b.unlockAndWake()
	b.dropped, b.messages = true, nil
}

// available returns how many of a line's waiters could be served now. The caller holds mu.
func (b *Box) available(l *line) int {
	switch {
	case b.dropped:
		return math.MaxInt
	case l == &b.senders:
		return Capacity - len(b.messages)
	}
	return len(b.messages)
}

func (b *Box) unlockAndWake(due ...func(wire.Status)) {
	for _, l := range [...]*line{&b.receivers, &b.senders} {
		due = append(due, l.due(b.available(l))...)
		if l.woken > 0 && l.timer == nil {
			l.moved, l.timer = false, time.AfterFunc(claimTime, func() { b.lapse(l) })
		}
	}
	status := wire.OK
	if b.dropped {
		status = wire.Unknown
	}
	b.mu.Unlock()
	for _, wake := range due {
		wake(status)
	}
}

// lapse stops expecting the waiters that have been woken. If none of them has come, it wakes all
// the rest, since there is no telling how many more are absent.
func (b *Box) lapse(l *line) {
	var due []func(wire.Status)
	b.mu.Lock()
	if !l.moved && b.available(l) > 0 {
		due = l.due(math.MaxInt)
	}
	l.woken, l.timer = 0, nil
	b.unlockAndWake(due...)
}
