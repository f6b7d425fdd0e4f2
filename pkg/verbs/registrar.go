package verbs

import (
	"context"
	"sync"
	"sync/atomic"

	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
)

// registrar runs registrations side by side. Each keeps a core busy pinning pages, or waits for a device.
type registrar struct {
	helpers chan struct{} // a place for each goroutine that works beside a caller
	busy    sync.Map      // what is being registered, to a channel that is closed at the end
}

func newRegistrar() *registrar {
	return &registrar{helpers: make(chan struct{}, min(max(transport.Cores, 8), 32))}
}

// each returns the errors of f for 0 to count-1. The caller works too, so that a short
// registration never waits for others' long ones. Once ctx has ended, no more are begun.
func (r *registrar) each(ctx context.Context, count int, f func(int) error) []error {
	errs := make([]error, count)
	do := func(i int) {
		defer panics.Catch(&errs[i])
		if errs[i] = context.Cause(ctx); errs[i] == nil {
			errs[i] = f(i)
		}
	}
	var taken atomic.Int64
	take := func() int { return int(taken.Add(1)) - 1 }
	var helping sync.WaitGroup
	for i := take(); i < count; i = take() {
		for spare := count - int(taken.Load()); spare > 0 && r.tryHelper(); spare-- {
			helping.Go(func() {
				defer func() { <-r.helpers }()
				for i := take(); i < count; i = take() {
					do(i)
				}
			})
		}
		do(i)
	}
	helping.Wait()
	return errs
}

func (r *registrar) tryHelper() bool {
	select {
	case r.helpers <- struct{}{}:
		return true
	default:
		return false
	}
}

// lock keeps two transfers from registering the same part of some memory at once.
func (r *registrar) lock(memory any, part deviceSpan) (unlock func()) {
	key, ended := [2]any{memory, part}, make(chan struct{})
	for {
		other, taken := r.busy.LoadOrStore(key, ended)
		if !taken {
			return func() {
				r.busy.Delete(key)
				close(ended)
			}
		}
		<-other.(chan struct{})
	}
}
