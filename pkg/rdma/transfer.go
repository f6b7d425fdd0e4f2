package rdma

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/latch"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/wire"
)

// NoTimeout lets a transfer take as long as it needs.
const NoTimeout = time.Duration(math.MaxInt64)

// Transfer is work that has been started. It goes on whether or not anyone
// waits, and its local memory is in use until it has ended.
type Transfer struct {
	manager    *Manager
	operations int
	timeout    time.Duration
	inner      bool // it is a step of another, which counts its failures
	ended      latch.Latch
	routes     atomic.Uint32 // those used
	value      int64         // written under a hold

	mu        sync.Mutex
	open      int    // holds not yet released; it ends with the last
	then      func() // runs, under a hold, once all else has succeeded
	legs      []*leg
	errand    *errand
	helped    bool // a waiter has been, and may not come again
	failures  []Failure
	cause     error // why it was aborted
	timer     *time.Timer
	ctx       context.Context // made on demand, and ended by an abort
	cancel    context.CancelCauseFunc
	done      chan struct{} // made on demand
	callbacks []func()
	err       error

	// Room for the usual case, which so takes one allocation.
	firstLeg leg
	oneLeg   [1]*leg
}

// newTransfer returns a transfer with one hold, the caller's.
func (m *Manager) newTransfer(operations int, timeout time.Duration) (*Transfer, error) {
	if timeout <= 0 {
		return nil, invalid("the timeout has to be above zero, not %v", timeout)
	}
	if m.closed.Load() {
		return nil, fault.ErrClosed
	}
	t := &Transfer{manager: m, operations: operations, timeout: timeout, open: 1}
	t.legs = t.oneLeg[:0]
	return t, nil
}

// detach releases the caller's hold. Work that is still going on then needs a clock.
func (t *Transfer) detach() {
	t.mu.Lock()
	wanted := true
	if t.open > 1 || t.then != nil {
		t.timer = time.AfterFunc(t.timeout, t.expire)
		wanted = t.manager.track(t)
	}
	t.unlockAndRelease()
	if !wanted {
		t.abort(fault.ErrClosed)
	}
}

func (t *Transfer) expire() {
	t.abort(fault.Errorf(fault.Timeout, "timed out after %v", t.timeout))
}

func (t *Transfer) hold() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.open++
}

// release gives up a hold, and records what failed under it.
func (t *Transfer) release(failures ...Failure) {
	t.mu.Lock()
	t.failures = append(t.failures, failures...)
	t.unlockAndRelease()
}

func (t *Transfer) unlockAndRelease() {
	if t.open--; t.open > 0 {
		t.mu.Unlock()
		return
	}
	if then := t.then; then != nil && len(t.failures) == 0 {
		t.then, t.open = nil, 1
		t.mu.Unlock()
		then()
		t.release()
		return
	}
	if len(t.failures) > 0 {
		// A tensor is many ranges, and one failure.
		slices.SortStableFunc(t.failures, func(a, b Failure) int { return cmp.Compare(a.Index, b.Index) })
		t.failures = slices.CompactFunc(t.failures, func(a, b Failure) bool { return a.Index == b.Index })
		if !t.inner {
			t.manager.countFailures(t.failures)
		}
		t.err = &TransferError{t.operations, t.failures}
	}
	if t.timer != nil {
		t.timer.Stop()
		t.manager.untrack(t)
	}
	if t.cancel != nil {
		t.cancel(nil)
	}
	t.ended.Set()
	if t.done != nil {
		close(t.done)
	}
	callbacks := t.callbacks
	t.legs, t.callbacks = nil, nil
	t.mu.Unlock()
	for _, callback := range callbacks {
		callback()
	}
}

// context returns a context that ends when the transfer is aborted.
func (t *Transfer) context() context.Context {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ctx == nil {
		if t.ctx, t.cancel = context.WithCancelCause(context.Background()); t.cause != nil {
			t.cancel(t.cause)
		}
	}
	return t.ctx
}

// spawn runs f in a goroutine, under a hold of its own.
func (t *Transfer) spawn(f func(context.Context) []Failure) {
	t.hold()
	go func() {
		var failures []Failure
		var panicked error
		defer func() {
			if panicked != nil {
				failures = []Failure{{Err: panicked}}
			}
			t.release(failures...)
		}()
		defer panics.Catch(&panicked)
		failures = f(t.context())
	}()
}

// perform makes f the transfer's one operation, and releases the caller's hold.
// If f fails as an inner transfer did, so does this one.
func (t *Transfer) perform(operation string, owner *wire.Owner, f func(context.Context) error) {
	t.spawn(func(ctx context.Context) []Failure {
		err := f(ctx)
		if batch, ok := errors.AsType[*TransferError](err); ok {
			t.operations = batch.Operations
			return batch.Failures
		}
		if err == nil {
			return nil
		}
		return []Failure{t.manager.failure(operation, owner, err)}
	})
	t.detach()
}

// conclude releases the hold of the transfer's one operation.
func (t *Transfer) conclude(operation string, owner *wire.Owner, err error) {
	if err == nil {
		t.release()
	} else {
		t.release(t.manager.failure(operation, owner, err))
	}
}

func (m *Manager) failure(operation string, owner *wire.Owner, err error) Failure {
	return Failure{Operation: operation, Owner: owner.String(), Err: m.elaborate(err, owner)}
}

func (t *Transfer) aborted() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.cause != nil
}

// elaborate adds to a timeout what is known of its cause.
func (m *Manager) elaborate(err error, owner *wire.Owner) error {
	if fault.KindOf(err) == fault.Timeout {
		if p, ok := m.peers.Load(owner.Instance); ok {
			if trouble := p.(*peer).Trouble(); trouble != nil {
				return fault.Errorf(fault.Timeout, "%w (%v)", err, trouble)
			}
		}
	}
	return err
}

// abort fails whatever has not been done. The transfer ends once its memory is safe.
func (t *Transfer) abort(cause error) {
	t.mu.Lock()
	if t.cause != nil || t.ended.IsSet() {
		t.mu.Unlock()
		return
	}
	if t.cause = cause; t.cancel != nil {
		t.cancel(cause)
	}
	legs := t.legs
	t.mu.Unlock()
	for _, l := range legs {
		l.abort(cause)
	}
}

// Cancel fails what is left of the transfer. As after a timeout, it ends a
// moment later, when its local memory is safe.
func (t *Transfer) Cancel() { t.abort(context.Canceled) }

// Err returns nil until the transfer has ended, and then its outcome: nil or a
// [*TransferError].
func (t *Transfer) Err() error {
	if !t.ended.IsSet() {
		return nil
	}
	return t.err
}

// Value returns the result of a transfer that has one, once it has succeeded.
func (t *Transfer) Value() int64 {
	if !t.Ended() {
		return 0
	}
	return t.value
}

// Ended reports whether the transfer has ended.
func (t *Transfer) Ended() bool { return t.ended.IsSet() }

// Done returns a channel that is closed when the transfer has ended.
func (t *Transfer) Done() <-chan struct{} {
	t.help(0)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.done == nil {
		if t.done = make(chan struct{}); t.ended.IsSet() {
			close(t.done)
		}
	}
	return t.done
}

// AfterEnd has f called once the transfer has ended, perhaps at once. f must
// not block.
func (t *Transfer) AfterEnd(f func()) {
	t.mu.Lock()
	if !t.ended.IsSet() {
		t.callbacks = append(t.callbacks, f)
		t.mu.Unlock()
		return
	}
	t.mu.Unlock()
	f()
}

// help does what this thread can toward the end, which spares waking another.
func (t *Transfer) help(limit time.Duration) {
	t.mu.Lock()
	legs := t.legs
	t.mu.Unlock()
	if len(legs) > 1 {
		limit = 0
	}
	for _, l := range legs {
		l.conn.Help(&l.job, limit)
	}
	t.runErrand(limit)
}

// Poll blocks this thread for up to limit, and reports whether the transfer has ended. If not,
// it goes on.
func (t *Transfer) Poll(limit time.Duration) bool {
	if t.Ended() {
		return true
	}
	start := time.Now()
	t.help(limit)
	t.ended.Wait(limit - time.Since(start))
	return t.Ended()
}

// Wait returns the transfer's outcome. If ctx ends first, Wait cancels the
// transfer and waits for that, so the local memory is always free on return.
func (t *Transfer) Wait(ctx context.Context) error {
	if !t.Ended() {
		defer context.AfterFunc(ctx, func() { t.abort(contextError(ctx)) })()
		if t.help(NoTimeout); !t.Ended() {
			<-t.Done()
		}
	}
	return t.err
}

func contextError(ctx context.Context) error {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fault.Errorf(fault.Timeout, "%w", context.Cause(ctx))
	}
	return context.Cause(ctx)
}

// run starts a transfer, unless ctx has ended, and waits for it.
func run(ctx context.Context, start func() (*Transfer, error)) error {
	if ctx.Err() != nil {
		return contextError(ctx)
	}
	t, err := start()
	if err != nil {
		return err
	}
	return t.Wait(ctx)
}
