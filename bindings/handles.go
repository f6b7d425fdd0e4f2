package bindings

import (
	"context"
	"slices"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// The functions here take a handle of any kind.

// buffersOf returns what to drop in order to revoke a handle.
func buffersOf(handle []byte) ([]rdma.Buffer, error) {
	switch wire.KindOf(handle) {
	case wire.TensorHandle:
		t, err := rdma.ParseTensor(handle)
		return t.Buffers(), err
	case wire.ModelHandle:
		m, err := rdma.ParseModel(handle)
		return m.Buffers(), err
	}
	b, err := rdma.ParseBuffer(handle)
	return []rdma.Buffer{b}, err
}

// onePerOwner returns the first of a handle's buffers in each of its owners.
func onePerOwner(handle, handleSize int64) ([]rdma.Buffer, error) {
	buffers, err := buffersOf(memory(handle, handleSize))
	seen := map[string]bool{}
	return slices.DeleteFunc(buffers, func(b rdma.Buffer) bool {
		again := seen[b.Owner()]
		seen[b.Owner()] = true
		return again
	}), err
}

// Kind checks a handle, and returns "buffer", "signal", "inbox", "tensor" or "model".
func Kind(handle, handleSize int64) (string, error) {
	return document(func() (any, error) {
		if _, err := buffersOf(memory(handle, handleSize)); err != nil {
			return nil, err
		}
		var h wire.Handle
		switch {
		case h.Parse(memory(handle, handleSize)) != nil:
		case h.IsInbox():
			return "inbox", nil
		case h.Access&wire.Countable != 0:
			return "signal", nil
		}
		return wire.KindOf(memory(handle, handleSize)), nil
	})
}

// Owners returns the names of a handle's.
func Owners(handle, handleSize int64) (string, error) {
	return document(func() (any, error) {
		buffers, err := onePerOwner(handle, handleSize)
		var names []string
		for _, b := range buffers {
			names = append(names, b.Owner())
		}
		return names, err
	})
}

// Transports connects to a handle's owners. Its value is the route to each.
func Transports(ticket int64, timeout float64, handle, handleSize int64) (int64, error) {
	var buffers []rdma.Buffer
	var connecting []*rdma.Transfer
	if _, err := nothing(func() (err error) {
		buffers, err = onePerOwner(handle, handleSize)
		for i := 0; i < len(buffers) && err == nil; i++ {
			var t *rdma.Transfer
			t, err = manager.StartConnect(buffers[i], duration(timeout))
			connecting = append(connecting, t)
		}
		return err
	}); err != nil {
		return 0, err
	}
	return inBackground(ticket, func() (any, error) {
		ctx, cancel := context.WithTimeout(context.Background(), duration(timeout))
		defer cancel()
		routes := make([]string, len(buffers))
		for i, b := range buffers {
			err := connecting[i].Wait(context.Background())
			if err == nil {
				routes[i], err = manager.Transport(ctx, b)
			}
			if err != nil {
				return nil, err
			}
		}
		return routes, nil
	})
}

// Probe starts an operation that moves nothing, and succeeds if all of a handle is still served.
func Probe(ticket int64, timeout float64, handle, handleSize int64) (int64, error) {
	return start(ticket, func() (*rdma.Transfer, error) {
		buffers, err := buffersOf(memory(handle, handleSize))
		action, empty := manager.NewAction(), rdma.Layout{ItemSize: 1, Shape: []int64{0}, Strides: []int64{0}}
		for i := 0; i < len(buffers) && err == nil; i++ {
			err = action.ReadTensor(nil, empty, buffers[i], empty)
		}
		if err != nil {
			return nil, err
		}
		return action.Start(duration(timeout))
	})
}

// Drop starts revoking a handle. The caller then has to collect the releases, by [NextReleased].
func Drop(ticket int64, timeout float64, handle, handleSize int64) (int64, error) {
	return start(ticket, func() (*rdma.Transfer, error) {
		if wire.KindOf(memory(handle, handleSize)) == wire.TensorHandle {
			if t, err := wire.ParseTensor(memory(handle, handleSize)); err == nil && t.View {
				return nil, invalid("cannot drop a view or slice: drop the handle that it came from")
			}
		}
		buffers, err := buffersOf(memory(handle, handleSize))
		if err != nil {
			return nil, err
		}
		events.addDropping(1)
		defer events.addDropping(-1)
		return manager.StartDropAll(buffers, duration(timeout))
	})
}
