package rdma

import (
	"context"
	"errors"
	"math"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/plan"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/wire"
)

// NoTimeout lets a transfer take as long as it needs.
const NoTimeout = time.Duration(math.MaxInt64)

// Transfer is work that has been started. It goes on whether or not anyone
// waits, and its local memory is in use until it has ended.
type Transfer struct {
	core transfer.Transfer
	err  atomic.Pointer[TransferError] // made from the core's on first use
}

// blockTransfer is a transfer that moves blocks, with room for their run in the same allocation.
// It fits in 512 bytes, above which Go allocates more slowly.
type blockTransfer struct {
	Transfer
	run plan.Run
}

// newTransfer returns a transfer on which the caller has a hold.
func (m *Manager) newTransfer(operations int, timeout time.Duration) (*Transfer, error) {
	t := new(Transfer)
	if err := m.transfers.Begin(&t.core, operations, timeout); err != nil {
		return nil, err
	}
	return t, nil
}

// perform starts a transfer whose one operation is f, which also gives its Value.
func (m *Manager) perform(operation string, owner *wire.Owner, timeout time.Duration, f func(context.Context) (int64, error)) (*Transfer, error) {
	return m.performAs(transfer.Subject{Operation: operation, Owner: owner}, 0, timeout, f)
}

// performAs is perform for an operation that may have several owners, and expects to move size bytes.
func (m *Manager) performAs(subject transfer.Subject, size int64, timeout time.Duration, f func(context.Context) (int64, error)) (*Transfer, error) {
	t, err := m.newTransfer(1, timeout)
	if err != nil {
		return nil, err
	}
	t.core.Progress().Expect(size)
	t.core.PerformAs(subject, f)
	return t, nil
}

// Cancel fails what is left of the transfer, with an error that is a [context.Canceled]. As
// after a timeout, it ends a moment later, when its local memory is safe.
func (t *Transfer) Cancel() { t.core.Cancel() }

// Progress returns how many bytes have arrived, and of how many. Signals and messages do not
// count. The first goes down if something has to be sent again, and a [Replica] knows the second
// only once it has found its version.
func (t *Transfer) Progress() (done, total int64) { return t.core.Progress().Bytes() }

// Err returns nil until the transfer has ended, and then its outcome: nil or a
// [*TransferError].
func (t *Transfer) Err() error {
	failed, ok := errors.AsType[*fault.TransferError](t.core.Err())
	if !ok {
		return nil
	}
	if t.err.Load() == nil {
		t.err.CompareAndSwap(nil, newTransferError(failed))
	}
	return t.err.Load()
}

// Value returns the result of a transfer that has one, once it has succeeded.
func (t *Transfer) Value() int64 {
	if !t.Ended() {
		return 0
	}
	return t.core.Result
}

// Ended reports whether the transfer has ended.
func (t *Transfer) Ended() bool { return t.core.Ended() }

// Done returns a channel that is closed when the transfer has ended.
func (t *Transfer) Done() <-chan struct{} { return t.core.Done() }

// AfterEnd has f called once the transfer has ended, perhaps at once. f must
// not block.
func (t *Transfer) AfterEnd(f func()) { t.core.AfterEnd(f) }

// Poll blocks this thread for up to limit, and reports whether the transfer has ended. If not,
// it goes on.
func (t *Transfer) Poll(limit time.Duration) bool { return t.core.Poll(limit) }

// Glance is a brief [Transfer.Poll], for a caller such as an event loop, for which going to sleep
// and waking costs more than a short wait. It waits 150 µs at most, and only for a small
// transfer whose owner has lately answered that soon.
func (t *Transfer) Glance() bool { return t.core.PollBriefly() }

// Wait returns the transfer's outcome. If ctx ends first, Wait cancels the
// transfer and waits for that, so the local memory is always free on return.
func (t *Transfer) Wait(ctx context.Context) error {
	if t.core.Wait(ctx) == nil {
		return nil
	}
	return t.Err()
}

// Transports names the routes that the transfer has used so far.
func (t *Transfer) Transports() []string { return t.core.Progress().Routes().Names() }

// run starts a transfer, unless ctx has ended, and waits for it.
func run(ctx context.Context, start func() (*Transfer, error)) error {
	_, err := value(ctx, start)
	return err
}

// value is run for a transfer that has a result.
func value(ctx context.Context, start func() (*Transfer, error)) (int64, error) {
	return startAndWait(ctx, start, (*Transfer).Wait)
}

// step is value within the f of [Manager.perform], whose transfer takes on the failures.
func step(ctx context.Context, start func() (*Transfer, error)) (int64, error) {
	return startAndWait(ctx, start, (*Transfer).waitAsStep)
}

func (t *Transfer) waitAsStep(ctx context.Context) error { return t.core.Wait(ctx) }

func startAndWait(ctx context.Context, start func() (*Transfer, error), wait func(*Transfer, context.Context) error) (int64, error) {
	if ctx.Err() != nil {
		return 0, transfer.ContextError(ctx)
	}
	t, err := start()
	if err == nil {
		err = wait(t, ctx)
	}
	if err != nil {
		return 0, err
	}
	return t.Value(), nil
}
