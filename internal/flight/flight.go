// Package flight shares one slow attempt, such as a dial, among its callers.
//
// Unlike x/sync/singleflight, each caller keeps its own deadline, and the
// attempt is cancelled exactly when the last of them has given up.
package flight

import (
	"context"
	"sync"

	"monarch_rdma/internal/panics"
)

// Flight runs at most one wanted attempt at a time. The zero value is ready.
type Flight struct {
	mu      sync.Mutex
	current *attempt
}

type attempt struct {
	waiters int // guarded by Flight.mu
	cancel  context.CancelFunc
	done    chan struct{}
	err     error
}

// Do joins the attempt under way, or starts f as a new one, and returns its
// error. An abandoned attempt may still be unwinding when the next one starts.
func (fl *Flight) Do(ctx context.Context, f func(context.Context) error) error {
	fl.mu.Lock()
	if fl.current == nil {
		fl.current = fl.start(f)
	}
	a := fl.current
	a.waiters++
	fl.mu.Unlock()

	select {
	case <-a.done:
		return a.err
	case <-ctx.Done():
	}
	fl.mu.Lock()
	defer fl.mu.Unlock()
	if a.waiters--; a.waiters == 0 {
		fl.retire(a)
	}
	return context.Cause(ctx)
}

func (fl *Flight) start(f func(context.Context) error) *attempt {
	ctx, cancel := context.WithCancel(context.Background())
	a := &attempt{cancel: cancel, done: make(chan struct{})}
	go func() {
		defer func() {
			fl.mu.Lock()
			defer fl.mu.Unlock()
			fl.retire(a)
			close(a.done)
		}()
		defer panics.Catch(&a.err)
		a.err = f(ctx)
	}()
	return a
}

func (fl *Flight) retire(a *attempt) {
	a.cancel()
	if fl.current == a {
		fl.current = nil
	}
}
