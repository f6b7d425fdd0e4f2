package bindings

import (
	"encoding"
	"time"

	"monarch_rdma/pkg/rdma"
)

func exposeOptions(ordinal int64, readOnly, immutable bool) []rdma.ExposeOption {
	options := append(make([]rdma.ExposeOption, 0, 4), reportRelease)
	if ordinal >= 0 {
		options = append(options, rdma.OnGPU(gpus.get(ordinal)))
	}
	if readOnly {
		options = append(options, rdma.ReadOnly())
	}
	if immutable {
		options = append(options, rdma.Immutable())
	}
	return options
}

// bytesOf returns those of a handle that has just been made, unless that failed.
func bytesOf(handle encoding.BinaryMarshaler, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return handle.MarshalBinary()
}

// Expose returns a new buffer's id, by which its release is reported, and its handle.
func Expose(address, size, ordinal int64, readOnly, immutable bool) (string, error) {
	return document(func() (any, error) {
		b, err := manager.Expose(memory(address, size), exposeOptions(ordinal, readOnly, immutable)...)
		handle, err := bytesOf(b, err)
		return [2]any{b.ID(), handle}, err
	})
}

// NewSignal returns a signal's handle.
func NewSignal() (string, error) {
	return document(func() (any, error) { return bytesOf(manager.NewSignal()) })
}

// withBuffer calls f with a parsed handle.
func withBuffer[T any](handle, handleSize int64, f func(rdma.Buffer) (T, error)) (result T, err error) {
	b, err := rdma.ParseBuffer(memory(handle, handleSize))
	if err != nil {
		return result, err
	}
	return f(b)
}

// Size checks a handle, and returns its buffer's size.
func Size(handle, handleSize int64) (int64, error) {
	return number(func() (int64, error) {
		return withBuffer(handle, handleSize, func(b rdma.Buffer) (int64, error) { return int64(b.Size()), nil })
	})
}

// Slice returns a slice's handle.
func Slice(handle, handleSize, from, to int64) (string, error) {
	return document(func() (any, error) {
		return withBuffer(handle, handleSize, func(b rdma.Buffer) ([]byte, error) { return bytesOf(b.Slice(int(from), int(to))) })
	})
}

// Transfer starts a read, or else a write. If the local memory is on a GPU, it comes after
// the work that is queued on that stream.
func Transfer(ticket int64, timeout float64, read bool, handle, handleSize, address, size, backing, ordinal, stream int64) (int64, error) {
	return start(ticket, func() (*rdma.Transfer, error) {
		return withBuffer(handle, handleSize, func(b rdma.Buffer) (*rdma.Transfer, error) {
			local, within, limit := memory(address, size), rdma.Within(backingOf(backing)), duration(timeout)
			switch {
			case ordinal >= 0:
				return transferAfter(gpus.get(ordinal), uintptr(stream), read, b, local, within, limit)
			case read:
				return manager.StartRead(local, b, limit, within)
			}
			return manager.StartWrite(b, local, limit, within)
		})
	})
}

func transferAfter(gpu rdma.GPU, stream uintptr, read bool, b rdma.Buffer, local []byte, within rdma.Option, timeout time.Duration) (*rdma.Transfer, error) {
	action := manager.NewAction()
	err := action.After(gpu, stream)
	switch {
	case err != nil:
	case read:
		err = action.Read(local, b, within)
	default:
		err = action.Write(b, local, within)
	}
	if err != nil {
		return nil, err
	}
	return action.Start(timeout)
}

func valueOf(t *rdma.Transfer) any { return t.Value() }

// AwaitSignal starts waiting until a signal has reached a value.
func AwaitSignal(ticket int64, timeout float64, handle, handleSize, atLeast int64) (int64, error) {
	return startValued(ticket, func() (*rdma.Transfer, error) {
		return withBuffer(handle, handleSize, func(b rdma.Buffer) (*rdma.Transfer, error) {
			return manager.StartWait(b, atLeast, duration(timeout))
		})
	}, valueOf)
}
