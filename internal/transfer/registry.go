package transfer

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/wire"
)

// Registry is all the transfers of one manager.
type Registry struct {
	// Trouble says why an owner has not been reached lately, or returns nil.
	Trouble func(*wire.Owner) error
	Stats   Stats

	closed atomic.Bool

	mu      sync.Mutex
	running map[*Transfer]tracked // those that have outlived the call that started them
}

// Begin makes a zero Transfer ready, with one hold: the caller's. It takes the caller's
// memory so that a transfer and what it runs can be one allocation.
func (r *Registry) Begin(t *Transfer, operations int, timeout time.Duration) error {
	if timeout <= 0 {
		return fault.Errorf(fault.Invalid, "the timeout has to be above zero, not %v", timeout)
	}
	if r.Closed() {
		return fault.ErrClosed
	}
	t.registry, t.operations, t.timeout, t.holds = r, operations, timeout, 1
	t.progress, t.parts = &t.ownProgress, t.onePart[:0]
	return nil
}

// BeginStep is Begin for a step of some larger work, which has the timeout and reports the
// failures. The step's progress counts toward parent's, unless that is nil.
func (r *Registry) BeginStep(t *Transfer, operations int, parent *Transfer) error {
	err := r.Begin(t, operations, NoTimeout)
	t.isStep = true
	if parent != nil {
		t.progress = parent.progress
	}
	return err
}

// Close makes Begin fail from now on.
func (r *Registry) Close() { r.closed.Store(true) }

// Closed reports whether Close has been called.
func (r *Registry) Closed() bool { return r.closed.Load() }

// AbortAll ends the transfers of a closed registry, and waits for them.
func (r *Registry) AbortAll() {
	r.mu.Lock()
	running := slices.Collect(maps.Keys(r.running))
	r.mu.Unlock()
	for _, t := range running {
		t.Abort(fault.ErrClosed)
		<-t.Done()
	}
}

// track lets AbortAll and Running find a transfer. It reports false if that may have run already.
func (r *Registry) track(t *Transfer, subject Subject) (open bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.running == nil {
		r.running = map[*Transfer]tracked{}
	}
	r.running[t] = tracked{subject, time.Since(clockStart)}
	return !r.Closed()
}

func (r *Registry) untrack(t *Transfer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.running, t)
}

// Counted is the routes that statistics tell apart. Zero is for failures before a route was chosen.
var Counted = [...]wire.Routes{0, wire.Memory, wire.Verbs, wire.TCP}

// Stats is indexed by one of Counted.
type Stats [wire.TCP + 1]struct{ Operations, Bytes, Errors atomic.Int64 }

// Add counts operations that have succeeded.
func (s *Stats) Add(route wire.Routes, operations int, bytes uint64) {
	s[route].Operations.Add(int64(operations))
	s[route].Bytes.Add(int64(bytes))
}

func (s *Stats) addFailures(failures []fault.Failure) {
	for _, f := range failures {
		for _, route := range Counted {
			if f.Transport == route.String() || f.Transport == "" && route == 0 {
				s[route].Errors.Add(1)
			}
		}
	}
}
