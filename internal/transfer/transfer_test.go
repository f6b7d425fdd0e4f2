package transfer

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/spin"
	"monarch_rdma/internal/wire"
)

var (
	owner     = &wire.Owner{Host: "owner"}
	errFirst  = errors.New("first")
	errSecond = errors.New("second")
)

func newRegistry() *Registry {
	return &Registry{Trouble: func(*wire.Owner) error { return errors.New("no answer at its address") }}
}

func begin(t *testing.T, r *Registry, operations int, timeout time.Duration) *Transfer {
	x := new(Transfer)
	require.NoError(t, r.Begin(x, operations, timeout))
	return x
}

// part passes on each abort, and keeps its hold.
type part chan error

func (p part) Abort(cause error)  { p <- cause }
func (part) Help(time.Duration)   {}
func (part) Quick() *spin.Backoff { return nil }

func untilAborted(ctx context.Context) (int64, error) {
	<-ctx.Done()
	return 0, context.Cause(ctx)
}

func TestAbortedTransferEndsOnlyWithItsLastHold(t *testing.T) {
	r := newRegistry()
	x, p, calls := begin(t, r, 1, NoTimeout), make(part, 2), 0
	require.NoError(t, x.Join(p))
	x.AfterEnd(func() { calls++ })
	x.AfterEnd(func() { calls *= 10 })
	x.Detach()
	x.Abort(errFirst)
	x.Abort(errSecond)
	require.Equal(t, errFirst, <-p)
	require.Empty(t, p, "the first cause stands")
	require.Equal(t, errFirst, x.Join(make(part)), "a late part is told not to start")

	x.Release(x.Failure(0, "read", owner, errFirst))
	require.False(t, x.Poll(time.Millisecond))
	require.NoError(t, x.Err())
	require.Zero(t, calls)
	x.Release()
	<-x.Done()
	assert.ErrorIs(t, x.Err(), errFirst)
	x.AfterEnd(func() { calls++ })
	assert.Equal(t, 11, calls)
	assert.Empty(t, r.running)
}

func TestEachOperationFailsOnceAndInOrder(t *testing.T) {
	r := newRegistry()
	x := begin(t, r, 9, NoTimeout)
	want := []fault.Failure{{Index: 2, Err: errFirst}, {Index: 7, Transport: "tcp", Err: errFirst}}
	x.Release(want[1], want[0], fault.Failure{Index: 7, Transport: "tcp", Err: errSecond})
	assert.Equal(t, &fault.TransferError{Operations: 9, Failures: want}, x.Err())
	assert.EqualValues(t, 1, r.Stats[0].Errors.Load())
	assert.EqualValues(t, 1, r.Stats[wire.TCP].Errors.Load())
}

func TestThenRunsLastAndOnlyAfterSuccess(t *testing.T) {
	for _, err := range []error{nil, errFirst} {
		x, ran := begin(t, newRegistry(), 1, NoTimeout), false
		x.Then(func() { ran = !x.Ended() })
		x.Hold()
		x.Detach()
		require.False(t, ran)
		x.Conclude("write", owner, err)
		assert.True(t, x.Ended())
		assert.Equal(t, err == nil, ran)
	}
}

func TestTimeoutSaysWhatIsKnownOfTheOwner(t *testing.T) {
	x := begin(t, newRegistry(), 1, time.Millisecond)
	x.Perform("wait", owner, untilAborted)
	err := x.Wait(t.Context())
	assert.ErrorIs(t, err, fault.Timeout)
	assert.ErrorContains(t, err, "timed out after 1ms (no answer at its address)")
	assert.ErrorIs(t, newRegistry().Begin(new(Transfer), 1, 0), fault.Invalid)
}

func TestWaitAbortsWhenItsContextEnds(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	x := begin(t, newRegistry(), 1, NoTimeout)
	x.Perform("wait", owner, untilAborted)
	assert.ErrorIs(t, x.Wait(ctx), fault.Timeout)
	assert.True(t, x.Ended())
}

func TestStepGivesItsProgressAndFailuresToItsParent(t *testing.T) {
	r := newRegistry()
	x := begin(t, r, 1, NoTimeout)
	failure := fault.Failure{Index: 3, Transport: "memory", Err: errFirst}
	x.Perform("read", owner, func(ctx context.Context) (int64, error) {
		step := new(Transfer)
		assert.NoError(t, r.BeginStep(step, 5, From(ctx)))
		step.Progress().Done.Add(40)
		step.Count(wire.Relay, 4, 40)
		step.Release(failure)
		return 0, step.Wait(ctx)
	})
	assert.Equal(t, &fault.TransferError{Operations: 5, Failures: []fault.Failure{failure}}, x.Wait(t.Context()))
	assert.EqualValues(t, 40, x.Progress().Done.Load())
	assert.Equal(t, wire.Memory, x.Progress().Routes())
	assert.EqualValues(t, 1, r.Stats[wire.Memory].Errors.Load(), "the failure counts once")
}

func TestPanicFailsTheTransfer(t *testing.T) {
	x := begin(t, newRegistry(), 1, NoTimeout)
	x.Perform("read", owner, func(context.Context) (int64, error) { panic("on purpose") })
	assert.ErrorContains(t, x.Wait(t.Context()), "on purpose")
}

func TestClosingEndsEveryTransfer(t *testing.T) {
	r := newRegistry()
	running, late := begin(t, r, 1, NoTimeout), begin(t, r, 1, NoTimeout)
	running.Perform("wait", owner, untilAborted)
	r.Close()
	r.AbortAll()
	assert.ErrorIs(t, running.Err(), fault.ErrClosed)
	late.Perform("wait", owner, untilAborted)
	assert.ErrorIs(t, late.Wait(t.Context()), fault.ErrClosed)
	assert.ErrorIs(t, r.Begin(new(Transfer), 1, NoTimeout), fault.ErrClosed)
}

type reply func()

func (r reply) Collect(time.Duration) { r() }

func TestReplyIsLeftOnlyForAWaiterThatHasYetToCome(t *testing.T) {
	x := begin(t, newRegistry(), 1, NoTimeout)
	require.True(t, x.Offer(reply(func() { x.Release() })))
	require.False(t, x.Offer(reply(nil)), "there is room for one")
	assert.True(t, x.Poll(time.Second))

	x = begin(t, newRegistry(), 1, NoTimeout)
	x.Poll(0)
	assert.False(t, x.Offer(reply(nil)), "its waiter may be asleep")
}
