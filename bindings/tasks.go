package bindings

import (
	"sync"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/latch"
	"monarch_rdma/internal/panics"
)

// task is an operation that is not a transfer.
type task struct {
	ended latch.Latch
	value any
	err   error

	mu       sync.Mutex
	afterEnd func()
}

func (t *task) Ended() bool          { return t.ended.IsSet() }
func (t *task) Glance() bool         { return t.Ended() }
func (t *task) Err() error           { return t.err }
func (t *task) Transports() []string { return nil }

func (t *task) Progress() (done, total int64) { return 0, 0 }

func (t *task) Poll(limit time.Duration) bool {
	t.ended.Wait(limit)
	return t.Ended()
}

// AfterEnd is called once at most.
func (t *task) AfterEnd(f func()) {
	t.mu.Lock()
	ended := t.Ended()
	t.afterEnd = f
	t.mu.Unlock()
	if ended {
		f()
	}
}

// end does nothing after the first time.
func (t *task) end(err error) {
	t.mu.Lock()
	if t.Ended() {
		t.mu.Unlock()
		return
	}
	afterEnd := t.afterEnd
	t.err = err
	t.ended.Set()
	t.mu.Unlock()
	if afterEnd != nil {
		afterEnd()
	}
}

// inBackground is the body of a call whose work has to wait for something.
func inBackground(ticket int64, f func() (any, error)) (int64, error) {
	return startValued(ticket, func() (*task, error) {
		t := new(task)
		go func() {
			var err error
			defer func() { t.end(err) }()
			defer panics.Catch(&err)
			t.value, err = f()
		}()
		return t, nil
	}, func(t *task) any { return t.value })
}

// promise is a task with no work in Go, so it can end at any time.
type promise struct{ *task }

func (p promise) Cancel() { p.end(fault.ErrCancelled) }

// Promise issues a ticket that Python ends itself, by [Resolve].
func Promise(ticket int64, timeout float64) (int64, error) { //nolint:revive // gopy needs every parameter named
	return start(ticket, func() (promise, error) { return promise{new(task)}, nil })
}

// Resolve ends a [Promise].
func Resolve(ticket int64) (int64, error) {
	return nothing(func() error {
		if t := tickets.get(ticket); t != nil {
			t.operation.(promise).end(nil)
		}
		return nil
	})
}
