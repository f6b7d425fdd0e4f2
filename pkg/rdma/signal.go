package rdma

import (
	"context"
	"math"
	"time"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/wire"
)

// NewSignal returns a counter in this process, from zero. It travels and is
// dropped like any buffer. See [Action.Signal] and [Manager.Wait].
func (m *Manager) NewSignal() (Buffer, error) {
	return m.Expose(counter.NewWord(), func(e *exposure) { e.access = wire.Countable | wire.Droppable })
}

// Signal adds to a signal after every other operation of the action has landed,
// and not at all if one of them fails.
func (a *Action) Signal(signal Buffer, add int64) error {
	if signal.handle.Access&wire.Countable == 0 {
		return invalid("the buffer is not a signal")
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.appendAtomic(&a.signals, &signal.handle, nil, nil, wire.Atomic{Operand: add})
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
	t, err := m.newTransfer(1, timeout)
	if err != nil {
		return nil, err
	}
	s := m.server.Load()
	if !s.owns(h) {
		p := m.peer(h.Owner)
		t.perform("wait", h.Owner, func(ctx context.Context) (err error) {
			t.value, err = counter.Wait(ctx, p.Peer, h.Range, atLeast, timeout)
			return err
		})
		return t, nil
	}
	// With no goroutine between, the thread that applies the signal wakes the waiter.
	t.hold()
	cancel := s.counters.Watch(&h.Range, atLeast, func(value int64, status wire.Status) {
		t.value = value
		t.conclude("wait", h.Owner, status.Err())
	})
	ctx := t.context()
	context.AfterFunc(ctx, func() {
		if cancel() {
			t.conclude("wait", h.Owner, context.Cause(ctx))
		}
	})
	t.detach()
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
	t, err := m.newTransfer(1, timeout)
	if err != nil {
		return nil, err
	}
	t.perform("wait", counters[0].handle.Owner, func(ctx context.Context) error {
		t.value = math.MaxInt64
		for _, c := range counters {
			seen, err := value(ctx, func() (*Transfer, error) { return m.StartWait(c, atLeast, timeout) })
			if t.value = min(t.value, seen); err != nil {
				return err
			}
		}
		return nil
	})
	return t, nil
}

// value is run for a transfer that has a result.
func value(ctx context.Context, start func() (*Transfer, error)) (int64, error) {
	var t *Transfer
	err := run(ctx, func() (_ *Transfer, err error) {
		t, err = start()
		return t, err
	})
	if err != nil {
		return 0, err
	}
	return t.Value(), nil
}
