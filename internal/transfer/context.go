package transfer

import (
	"context"
	"errors"
	"time"

	"monarch_rdma/internal/fault"
)

// Context returns a context that ends when the transfer is aborted, and that [From] knows.
func (t *Transfer) Context() context.Context {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ctx == nil {
		t.ctx, t.cancel = context.WithCancelCause((*root)(t))
		if t.cause != nil {
			t.cancel(t.cause)
		}
	}
	return t.ctx
}

// Root returns a context that never ends, and in which [From] finds t.
func (t *Transfer) Root() context.Context { return (*root)(t) }

// From returns the transfer that a context was derived from, or nil.
func From(ctx context.Context) *Transfer {
	t, _ := ctx.Value(rootKey{}).(*Transfer)
	return t
}

// root is a transfer as a context that never ends. Unlike [context.WithValue], it allocates nothing.
type root Transfer

type rootKey struct{}

func (*root) Deadline() (time.Time, bool) { return time.Time{}, false }
func (*root) Done() <-chan struct{}       { return nil }
func (*root) Err() error                  { return nil }

func (r *root) Value(key any) any {
	if key == (rootKey{}) {
		return (*Transfer)(r)
	}
	return nil
}

// ContextError returns nil until ctx has ended, and then why. A deadline is of kind [fault.Timeout].
func ContextError(ctx context.Context) error {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fault.Errorf(fault.Timeout, "%w", context.Cause(ctx))
	}
	return context.Cause(ctx)
}
