package rdma

import (
	"context"
	"math"
	"time"

	"monarch_rdma/internal/atomics"
	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/wire"
)

// NewSignal returns a counter in this process, from zero. It travels and is
// dropped like any buffer. See [Action.Signal] and [Manager.Wait].
func (m *Manager) NewSignal() (Buffer, error) {
	b, err := m.Expose(counter.NewWord(), func(e *exposure) { e.access = wire.Countable | wire.Droppable })
	if err == nil {
		b.handle.AnnounceNotices()
	}
	return b, err
}

// Signal adds to a signal after every other operation of the action has landed,
// and not at all if one of them fails.
func (a *Action) Signal(signal Buffer, add int64) error {
	if signal.handle.Access&wire.Countable == 0 {
		return invalid("the buffer is not a signal")
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	link := a.manager.link(signal.handle.Owner)
	if a.rider = nil; signal.handle.TakesNotices() {
		a.offerRider(link, wire.SignalMethod, &signal.handle, wire.AppendValue(nil, add))
	}
	a.signals.Add(link.atomics, &signal.handle, atomics.Op{Atomic: wire.Atomic{Operand: add}, Index: a.count})
	a.added("signal", signal.handle.Owner)
	return nil
}

// Wait returns the value of a signal, or of versions, once it is atLeast or more.
func (m *Manager) Wait(ctx context.Context, signal Buffer, atLeast int64) (int64, error) {
	return value(ctx, func() (*Transfer, error) { return m.StartWait(signal, atLeast, NoTimeout) })
}

// StartWait is [Manager.Wait] as a transfer, whose Value is the result.
func (m *Manager) StartWait(signal Buffer, atLeast int64, timeout time.Duration) (*Transfer, error) {
	h := &signal.handle
	if h.Owner == nil {
		return nil, errZeroBuffer
	}
	s := m.server.Load()
	if !s.is(h.Owner) {
		peer := m.link(h.Owner).Peer
		return m.perform("wait", h.Owner, timeout, func(ctx context.Context) (int64, error) {
			return counter.Wait(ctx, peer, h.Range, atLeast, timeout)
		})
	}
	t, err := m.newTransfer(1, timeout)
	if err != nil {
		return nil, err
	}
	// The counter is in this process, so the thread that adds to it can end the transfer itself.
	t.core.Hold()
	cancel := s.counters.Watch(&h.Range, atLeast, func(value int64, status wire.Status) {
		t.core.Result = value
		t.core.Conclude("wait", h.Owner, status.Err())
	})
	ctx := t.core.Context()
	context.AfterFunc(ctx, func() {
		if cancel() {
			t.core.Conclude("wait", h.Owner, s.counters.Explain(context.Cause(ctx), &h.Range))
		}
	})
	t.core.DetachAs(transfer.Subject{Operation: "wait", Owner: h.Owner})
	return t, nil
}

// StartWaitAll is [Manager.StartWait] for several counters. Its Value is the lowest.
func (m *Manager) StartWaitAll(counters []Buffer, atLeast int64, timeout time.Duration) (*Transfer, error) {
	if len(counters) == 1 {
		return m.StartWait(counters[0], atLeast, timeout)
	}
	if len(counters) == 0 || counters[0].handle.Owner == nil {
		return nil, errZeroBuffer
	}
	return m.perform("wait", counters[0].handle.Owner, timeout, func(ctx context.Context) (int64, error) {
		lowest := int64(math.MaxInt64)
		for _, c := range counters {
			seen, err := step(ctx, func() (*Transfer, error) { return m.StartWait(c, atLeast, timeout) })
			if err != nil {
				return 0, err
			}
			lowest = min(lowest, seen)
		}
		return lowest, nil
	})
}
