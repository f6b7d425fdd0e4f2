package bindings

import (
	"sync"
	"time"

	"monarch_rdma/internal/panics"
)

// The states of a ticket.
const (
	succeeded = iota // with nothing more to tell
	pending
	ended // with an [Outcome]
)

// withSize adds to a state how many bytes its operation moves, as the call that starts one
// returns it. So Python needs no Outcome to know the progress of a plain success.
func withSize(state, bytes int64) int64 { return bytes<<2 | state }

// operation is what a ticket stands for: an [rdma.Transfer], or a task.
type operation interface {
	Ended() bool
	Err() error
	Poll(time.Duration) bool
	Glance() bool
	AfterEnd(func())
	Transports() []string
	Progress() (done, total int64)
}

// tickets holds the operations whose end Python has not published. Several of its threads
// may ask after one, so asking takes nothing away that another needs. A ticket that is not
// here has succeeded, or has been published.
var tickets table[*ticket]

type ticket struct {
	operation
	value   func() any // nil if it has none
	watched bool       // its outcome is wanted even if it succeeds with no value

	mu      sync.Mutex
	waiters int // threads in attend, which need no event
}

// watched is the tickets about to be issued whose outcome is wanted in any case.
var watched table[bool]

// Watch has a ticket that is about to be issued end with an [Outcome], whatever that is.
func Watch(id int64) (int64, error) {
	return nothing(func() error {
		watched.set(id, true)
		return nil
	})
}

func (t *ticket) state() int64 {
	switch {
	case !t.Ended():
		return pending
	case t.Err() != nil || t.value != nil || t.watched:
		return ended
	}
	return succeeded
}

// issue files an operation that has just been started, and returns its state [withSize].
func issue(id int64, o operation, value func() any) int64 {
	_, size := o.Progress()
	isWatched := watched.take(id)
	if value == nil && !isWatched && o.Ended() && o.Err() == nil {
		return withSize(succeeded, size)
	}
	t := &ticket{operation: o, value: value, watched: isWatched}
	state := t.state()
	if state != succeeded {
		tickets.set(id, t)
	}
	if state == pending {
		o.AfterEnd(func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			if t.waiters == 0 && tickets.get(id) != nil {
				events.post(func(b *eventBatch) { b.Ended = append(b.Ended, id) })
			}
		})
	}
	return withSize(state, size)
}

// start is the body of a call that starts an operation with no value.
func start[O operation](id int64, f func() (O, error)) (int64, error) {
	return startValued(id, f, nil)
}

// startValued is start for an operation whose success has a value.
func startValued[O operation](id int64, f func() (O, error), value func(O) any) (int64, error) {
	return number(func() (int64, error) {
		o, err := f()
		switch {
		case err != nil:
			return 0, err
		case value == nil:
			return issue(id, o, nil), nil
		}
		return issue(id, o, func() any { return value(o) }), nil
	})
}

// attend returns a ticket's state after some wait. A thread that sees the end has to publish it.
func attend(id int64, wait func(operation)) (state int64) {
	t := tickets.get(id)
	if t == nil {
		return succeeded
	}
	t.mu.Lock()
	t.waiters++
	t.mu.Unlock()
	defer func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.waiters--
		if state = t.state(); state == succeeded {
			tickets.take(id)
		}
	}()
	var logged error
	defer panics.Catch(&logged)
	wait(t.operation)
	return pending
}

// Outcome returns an ended ticket's error, value, routes and progress; or null once it has been forgotten.
func Outcome(id int64) (string, error) {
	return document(func() (any, error) {
		t := tickets.get(id)
		if t == nil {
			return nil, nil
		}
		outcome := struct {
			Error      *report  `json:"error"`
			Value      any      `json:"value"`
			Transports []string `json:"transports"`
			Progress   [2]int64 `json:"progress"`
		}{Error: reportOf(t.Err()), Transports: t.Transports()}
		outcome.Progress[0], outcome.Progress[1] = t.Progress()
		if t.Err() == nil && t.value != nil {
			outcome.Value = t.value()
		}
		return outcome, nil
	})
}

// Progress returns the bytes that a ticket's transfer has moved, and of how many. It is null for
// a promise, and for a ticket that has succeeded or been forgotten.
func Progress(id int64) (string, error) {
	return document(func() (any, error) {
		t := tickets.get(id)
		if t == nil {
			return nil, nil
		}
		if _, isPromise := t.operation.(promise); isPromise {
			return nil, nil
		}
		done, total := t.Progress()
		return [2]int64{done, total}, nil
	})
}

// Cancel hurries the end of a ticket's transfer or promise, if it has not ended.
func Cancel(id int64) (int64, error) {
	return nothing(func() error {
		if t := tickets.get(id); t != nil {
			if c, ok := t.operation.(interface{ Cancel() }); ok {
				panics.Go(c.Cancel) // which may wait for a device
			}
		}
		return nil
	})
}

// Forget lets go of a ticket whose outcome has been published, or that was never issued.
func Forget(id int64) (int64, error) {
	return nothing(func() error {
		tickets.take(id)
		watched.take(id)
		return nil
	})
}
