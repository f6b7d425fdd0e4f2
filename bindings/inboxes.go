package bindings

import (
	"cmp"
	"sync"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/pkg/rdma"
)

// NewInbox returns an inbox's handle.
func NewInbox() (string, error) {
	return document(func() (any, error) { return bytesOf(manager.NewInbox()) })
}

// receive is the taking of one message. Python's threads may race to take it, and all get the same.
type receive struct {
	inbox   rdma.Buffer
	began   time.Time
	timeout time.Duration

	mu      sync.Mutex
	waiting *rdma.Transfer
	ended   bool
	message []byte
	err     error
}

// Release ends its wait.
func (r *receive) Release() { r.current().Cancel() }

func (r *receive) current() *rdma.Transfer {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.waiting
}

// try takes a message if there is one, unless the receive has ended. The caller holds mu.
func (r *receive) try() {
	if r.ended {
		return
	}
	woken := r.waiting.Ended()
	if r.err = r.waiting.Err(); r.err == nil {
		r.message, r.ended, r.err = manager.TryReceive(r.inbox)
	}
	if !r.ended && r.err == nil && woken { // another has taken the message
		var next *rdma.Transfer
		if next, r.err = manager.StartWaitMessage(r.inbox, max(r.timeout-time.Since(r.began), 1)); r.err == nil {
			r.waiting = next
		}
	}
	if r.ended = r.ended || r.err != nil; r.ended {
		r.waiting.Cancel()
	}
}

// NewReceive returns a receive whose time runs from now. Only [TakeMessage] takes its message.
func NewReceive(handle, handleSize int64, timeout float64) (int64, error) {
	return number(func() (int64, error) {
		return withBuffer(handle, handleSize, func(b rdma.Buffer) (_ int64, err error) {
			r := &receive{inbox: b, began: time.Now(), timeout: duration(timeout)}
			if r.waiting, err = manager.StartWaitMessage(b, r.timeout); err != nil {
				return 0, err
			}
			return objects.add(r), nil
		})
	})
}

// TakeMessage returns a receive's message or its error, or null while it has neither.
func TakeMessage(id int64) (string, error) {
	return document(func() (any, error) {
		r := object[*receive](id)
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.try(); !r.ended {
			return nil, nil
		}
		return map[string]any{"message": append([]byte{}, r.message...), "error": reportOf(r.err)}, nil
	})
}

// CancelReceive ends a receive with no message, unless it has ended.
func CancelReceive(id int64) (int64, error) {
	return nothing(func() error {
		r := object[*receive](id)
		r.mu.Lock()
		defer r.mu.Unlock()
		if !r.ended {
			r.ended = true
			r.err = cmp.Or(r.waiting.Err(), fault.Errorf(fault.Cancelled, "receive on %s: cancelled", r.inbox.Owner()))
			r.waiting.Cancel()
		}
		return nil
	})
}

// AwaitMessage starts waiting until it is worth calling [TakeMessage] again. It has the receive's timeout.
func AwaitMessage(ticket int64, timeout float64, id int64) (int64, error) { //nolint:revive // gopy needs every parameter named
	return start(ticket, func() (*rdma.Transfer, error) { return object[*receive](id).current(), nil })
}
