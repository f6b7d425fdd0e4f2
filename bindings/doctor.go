package bindings

import (
	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/wire"
)

// Devices returns a line for each RDMA port and each problem.
func Devices() (string, error) {
	return document(func() (any, error) { return append([]string{}, manager.Devices()...), nil })
}

// GPUs returns what the driver says of each, or why it says nothing.
func GPUs() (string, error) {
	return document(func() (any, error) {
		all, err := cuda.Describe()
		found := map[string]any{"devices": append([]cuda.Description{}, all...), "error": nil}
		if err != nil {
			found["error"] = err.Error()
		}
		return found, nil
	})
}

// Addresses returns those that a buffer's handle advertises.
func Addresses(handle, handleSize int64) (string, error) {
	return document(func() (any, error) {
		var h wire.Handle
		if err := h.Parse(memory(handle, handleSize)); err != nil {
			return nil, err
		}
		return h.Owner.Addresses, nil
	})
}
