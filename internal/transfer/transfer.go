// Package transfer is the life of work that has been started: its timeout, its abort, its
// failures, its count of bytes and the threads that wait for it. It knows nothing of routes.
//
// A transfer counts holds. Whatever may still touch its local memory has one, and the
// transfer ends when the last is released. So one that has ended is safe, however it ended.
package transfer

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/latch"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/wire"
)

// NoTimeout lets a transfer take as long as it needs.
const NoTimeout = time.Duration(math.MaxInt64)

// Transfer is made ready by [Registry.Begin], which gives the caller a hold. The caller
// starts the work under that hold, and then calls [Transfer.Detach].
type Transfer struct {
	// Result is the outcome of work that has one. It is written under a hold.
	Result int64

	registry    *Registry
	operations  int
	timeout     time.Duration
	progress    *Progress // ownProgress, or that of the transfer that this is a step of
	ownProgress Progress
	ended       latch.Latch
	isStep      bool // of another transfer, which counts its failures in the statistics

	mu        sync.Mutex
	holds     int32
	waitedFor bool // a waiter has looked for a reply, and may not look again
	then      func()
	parts     []Part
	onePart   [1]Part // room for the usual case
	reply     Reply
	failed    *fault.TransferError // nil until something has failed
	cause     error                // why it was aborted
	timer     *time.Timer
	ctx       context.Context // made on demand, and ended by an abort
	cancel    context.CancelCauseFunc
	done      chan struct{} // made on demand
	afterEnd  func()
}

// Progress may be read at any time.
func (t *Transfer) Progress() *Progress { return t.progress }

// Count records operations that have succeeded on a route.
func (t *Transfer) Count(route wire.Routes, operations int, bytes uint64) {
	route = asCounted(route)
	t.registry.Stats.Add(route, operations, bytes)
	t.progress.routes.Or(uint32(route))
}

// Then has f called, under a hold, once all else has succeeded. It has to come before Detach,
// or first thing in an earlier f.
func (t *Transfer) Then(f func()) { t.then = f }

// Detach releases the hold that Begin gave. The timeout starts now if any work is left, so
// a transfer that is done within its call costs no timer.
func (t *Transfer) Detach() { t.DetachAs(Subject{}) }

// DetachAs is Detach for a transfer that [Registry.Running] is to list.
func (t *Transfer) DetachAs(subject Subject) {
	t.mu.Lock()
	open := true
	if t.holds > 1 || t.then != nil {
		t.timer = time.AfterFunc(t.timeout, t.expire)
		open = t.registry.track(t, subject)
	}
	t.unlockAndRelease()
	if !open {
		t.Abort(fault.ErrClosed)
	}
}

func (t *Transfer) expire() {
	t.Abort(t.progress.explain(fault.Errorf(fault.Timeout, "timed out after %v", t.timeout)))
}

// Cancel is an abort that the caller has asked for.
func (t *Transfer) Cancel() {
	if !t.Ended() {
		t.Abort(t.progress.explain(fault.ErrCancelled))
	}
}

// Hold takes another hold. The caller has one already.
func (t *Transfer) Hold() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.holds++
}

// Join takes a hold for a part, which then hears of aborts and gets help from waiters. If the
// transfer has been aborted already, Join returns why, and the part must only release its hold.
func (t *Transfer) Join(part Part) (aborted error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.holds++
	if t.cause == nil {
		t.parts = append(t.parts, part)
	}
	return t.cause
}

// Release gives up a hold, and records what failed under it.
func (t *Transfer) Release(failures ...fault.Failure) {
	t.mu.Lock()
	if len(failures) > 0 {
		if t.failed == nil {
			t.failed = new(fault.TransferError)
		}
		t.failed.Failures = append(t.failed.Failures, failures...)
	}
	t.unlockAndRelease()
}

func (t *Transfer) unlockAndRelease() {
	t.holds--
	if t.holds > 0 {
		t.mu.Unlock()
		return
	}
	if then := t.then; then != nil && t.failed == nil {
		t.then, t.holds = nil, 1
		t.mu.Unlock()
		then()
		t.Release()
		return
	}
	if e := t.failed; e != nil {
		// Several ranges of one operation may have failed. Keep the first.
		slices.SortStableFunc(e.Failures, func(a, b fault.Failure) int { return cmp.Compare(a.Index, b.Index) })
		e.Failures = slices.CompactFunc(e.Failures, func(a, b fault.Failure) bool { return a.Index == b.Index })
		if !t.isStep {
			t.registry.Stats.addFailures(e.Failures)
		}
		e.Operations = t.operations
	}
	if t.timer != nil {
		t.timer.Stop()
		t.registry.untrack(t)
	}
	if t.cancel != nil {
		t.cancel(nil)
	}
	t.ended.Set()
	if t.done != nil {
		close(t.done)
	}
	afterEnd := t.afterEnd
	t.parts, t.afterEnd = nil, nil
	t.mu.Unlock()
	if afterEnd != nil {
		afterEnd()
	}
}

// Abort fails whatever has not been done. The transfer ends once its memory is safe.
func (t *Transfer) Abort(cause error) {
	t.mu.Lock()
	if t.cause != nil || t.ended.IsSet() {
		t.mu.Unlock()
		return
	}
	t.cause = cause
	if t.cancel != nil {
		t.cancel(cause)
	}
	parts := t.parts
	t.mu.Unlock()
	for _, part := range parts {
		part.Abort(cause)
	}
}

// Aborted reports whether Abort has been called.
func (t *Transfer) Aborted() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.cause != nil
}

// Spawn runs f in a goroutine, under a hold of its own and with the transfer's context.
func (t *Transfer) Spawn(f func(context.Context) []fault.Failure) {
	t.Hold()
	go func() {
		var failures []fault.Failure
		var panicked error
		defer func() {
			if panicked != nil {
				failures = []fault.Failure{{Err: panicked}}
			}
			t.Release(failures...)
		}()
		defer panics.Catch(&panicked)
		failures = f(t.Context())
	}()
}

// Perform spawns f as the transfer's only operation, which gives its Result, and detaches. If f
// returns the error of a step, the transfer takes on that step's failures.
func (t *Transfer) Perform(operation string, owner *wire.Owner, f func(context.Context) (int64, error)) {
	t.PerformAs(Subject{Operation: operation, Owner: owner}, f)
}

// PerformAs is Perform for an operation that may have several owners. A failure names the first.
func (t *Transfer) PerformAs(subject Subject, f func(context.Context) (int64, error)) {
	t.Spawn(func(ctx context.Context) []fault.Failure {
		var err error
		t.Result, err = f(ctx)
		if step, ok := errors.AsType[*fault.TransferError](err); ok {
			t.operations = step.Operations
			return step.Failures
		}
		if err == nil {
			return nil
		}
		return []fault.Failure{t.Failure(0, subject.Operation, subject.Owner, err)}
	})
	t.DetachAs(subject)
}

// Conclude releases the hold of the transfer's only operation, which has failed unless err is nil.
func (t *Transfer) Conclude(operation string, owner *wire.Owner, err error) {
	if err == nil {
		t.Release()
	} else {
		t.Release(t.Failure(0, operation, owner, err))
	}
}

// Failure describes an operation that has failed. To a timeout it adds what is known of the cause.
func (t *Transfer) Failure(index int, operation string, owner *wire.Owner, err error) fault.Failure {
	if fault.KindOf(err) == fault.Timeout {
		if trouble := t.registry.Trouble(owner); trouble != nil {
			err = fault.Errorf(fault.Timeout, "%w (%v)", err, trouble)
		}
	}
	return fault.Failure{Index: index, Operation: operation, Owner: owner.String(), Err: err}
}
