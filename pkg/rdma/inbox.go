package rdma

import (
	"context"
	"errors"
	"time"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/inbox"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/wire"
)

// NewInbox returns a queue of up to 1,024 messages in this process. It travels and is dropped
// like any buffer, and a drop discards its messages. See [Action.Notify] and [Manager.Receive].
func (m *Manager) NewInbox() (Buffer, error) {
	b, err := m.Expose(counter.NewWord(), Immutable())
	if err != nil {
		return Buffer{}, err
	}
	m.server.Load().inboxes.Add(&b.handle.Range)
	b.handle.AnnounceInbox()
	return b, nil
}

var errNotAnInbox = invalid("the buffer is not an inbox")

// Notify adds a copy of a message of up to 64 KiB. Each run delivers it once, after every other
// operation and signal of the action has landed, and not at all if one of them fails. If the
// inbox is full, the run waits for room.
//
// A manager's messages reach an inbox in the order in which their runs were started. One whose
// run fails may have been delivered, but never twice.
func (a *Action) Notify(inbox Buffer, message []byte) error {
	switch {
	case !inbox.handle.IsInbox():
		return errNotAnInbox
	case len(message) > wire.MaxMessage:
		return invalid("the message has %d bytes, and the limit is %d: write the rest to a buffer", len(message), wire.MaxMessage)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	link, message := a.manager.link(inbox.handle.Owner), append([]byte{}, message...)
	a.offerRider(link, wire.NotifyMethod, &inbox.handle, message)
	a.messages.Add(link.messages, &inbox.handle.Range, message, a.count)
	a.added("notify", inbox.handle.Owner)
	return nil
}

// Receive waits for the oldest message in one of this manager's inboxes, and takes it. If it
// returns an error, it has taken none.
func (m *Manager) Receive(ctx context.Context, inbox Buffer) ([]byte, error) {
	for ctx.Err() == nil {
		message, ok, err := m.TryReceive(inbox)
		if !ok && err == nil {
			err = run(ctx, func() (*Transfer, error) { return m.StartWaitMessage(inbox, NoTimeout) })
		}
		if ok || err != nil {
			return message, err
		}
	}
	return nil, transfer.ContextError(ctx)
}

// TryReceive is [Manager.Receive] without the wait. It reports whether there was a message.
func (m *Manager) TryReceive(inbox Buffer) (message []byte, ok bool, err error) {
	box, err := m.findInbox(&inbox.handle)
	if err != nil {
		return nil, false, err
	}
	message, ok = box.Take()
	return message, ok, nil
}

// StartWaitMessage starts a transfer that ends when it is worth calling [Manager.TryReceive]. It takes
// no message, so it can be forgotten at any time. A cancel ends it with no error.
func (m *Manager) StartWaitMessage(inbox Buffer, timeout time.Duration) (*Transfer, error) {
	box, missing := m.findInbox(&inbox.handle)
	if errors.Is(missing, ErrInvalid) {
		return nil, missing
	}
	t, err := m.newTransfer(1, timeout)
	if err != nil {
		return nil, err
	}
	owner := inbox.handle.Owner
	if missing != nil {
		t.core.Conclude("receive", owner, missing)
		return t, nil
	}
	t.core.Hold()
	cancel := box.WatchMessages(func(status wire.Status) { t.core.Conclude("receive", owner, status.Err()) })
	ctx := t.core.Context()
	context.AfterFunc(ctx, func() {
		switch cause := context.Cause(ctx); {
		case !cancel():
		case errors.Is(cause, context.Canceled):
			t.core.Release()
		default:
			t.core.Conclude("receive", owner, cause)
		}
	})
	t.core.DetachAs(transfer.Subject{Operation: "receive", Owner: owner})
	return t, nil
}

func (m *Manager) findInbox(h *wire.Handle) (*inbox.Box, error) {
	s := m.server.Load()
	switch {
	case !h.IsInbox():
		return nil, errNotAnInbox
	case !s.is(h.Owner):
		return nil, invalid("only the owner %s can receive from this inbox", h.Owner)
	}
	if box := s.inboxes.Find(&h.Range); box != nil {
		return box, nil
	}
	return nil, wire.Unknown.Err()
}
