package transfer

import (
	"context"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/spin"
)

// A Part is work of a transfer's that is under way on a connection.
type Part interface {
	// Abort fails what is left of it, if anything is.
	Abort(cause error)
	// Help is as a transport.Conn's.
	Help(limit time.Duration)
	// Quick returns the record of how brief polls on its owner have gone, or nil if the
	// part is too large to end within one.
	Quick() *spin.Backoff
}

// A Reply is the answer to a request that has been sent. A waiter that reads it on its own
// thread spares waking two others.
type Reply interface {
	// Collect waits up to limit for it, and otherwise leaves it to a goroutine.
	Collect(limit time.Duration)
}

// Offer keeps a reply for the next call of [Transfer.CollectReply]. It refuses if it has one
// already, or if a waiter has come before and so may be asleep.
func (t *Transfer) Offer(r Reply) (kept bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.reply != nil || t.waitedFor {
		return false
	}
	t.reply = r
	return true
}

// CollectReply collects the reply that has been offered, if there is one.
func (t *Transfer) CollectReply(limit time.Duration) {
	t.mu.Lock()
	r := t.reply
	t.reply, t.waitedFor = nil, true
	t.mu.Unlock()
	if r != nil {
		r.Collect(limit)
	}
}

func (t *Transfer) currentParts() []Part {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.parts
}

// help has this thread do what it can of the work, which spares waking another.
func (t *Transfer) help(limit time.Duration) {
	parts := t.currentParts()
	if len(parts) > 1 { // staying with one would delay the others
		limit = 0
	}
	for _, part := range parts {
		part.Help(limit)
	}
	t.CollectReply(limit)
}

// Ended reports whether the transfer has ended.
func (t *Transfer) Ended() bool { return t.ended.IsSet() }

// Err returns nil until the transfer has ended, and then nil or a *fault.TransferError.
func (t *Transfer) Err() error {
	if !t.Ended() || t.failed == nil {
		return nil
	}
	return t.failed
}

// Done returns a channel that is closed when the transfer has ended.
func (t *Transfer) Done() <-chan struct{} {
	t.help(0)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.done == nil {
		t.done = make(chan struct{})
		if t.Ended() {
			close(t.done)
		}
	}
	return t.done
}

// AfterEnd has f called once the transfer has ended, perhaps at once. f must not block.
func (t *Transfer) AfterEnd(f func()) {
	t.mu.Lock()
	if !t.Ended() {
		if earlier := t.afterEnd; earlier != nil {
			t.afterEnd = func() { earlier(); f() }
		} else {
			t.afterEnd = f
		}
		t.mu.Unlock()
		return
	}
	t.mu.Unlock()
	f()
}

// Poll blocks this thread for up to limit, and reports whether the transfer has ended.
func (t *Transfer) Poll(limit time.Duration) bool {
	if t.Ended() {
		return true
	}
	start := time.Now()
	t.help(limit)
	t.ended.Wait(limit - time.Since(start))
	return t.Ended()
}

const briefPoll = 150 * time.Microsecond

// PollBriefly polls for up to 150 µs, but only for a small transfer whose owner has lately
// answered that soon. It reports whether the transfer has ended.
func (t *Transfer) PollBriefly() bool {
	if parts := t.currentParts(); len(parts) == 1 {
		if polls := parts[0].Quick(); polls != nil && polls.Due() {
			polls.Record(t.Poll(briefPoll))
		}
	}
	return t.Ended()
}

// Wait returns the transfer's outcome. If ctx ends first, Wait aborts the transfer and
// still waits for its end, so the local memory is always free on return.
func (t *Transfer) Wait(ctx context.Context) error {
	if !t.Ended() {
		defer context.AfterFunc(ctx, func() { t.abortFor(ctx) })()
		t.help(NoTimeout)
		if !t.Ended() {
			<-t.Done()
		}
	}
	return t.Err()
}

func (t *Transfer) abortFor(ctx context.Context) {
	cause := ContextError(ctx)
	if !t.isStep && fault.KindOf(cause) == fault.Timeout { // a step's cause says that already
		cause = t.progress.explain(cause)
	}
	t.Abort(cause)
}
