package bindings

import (
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// The functions that add to an action all start with the same parameters: the action, the
// remote side's handle, and the local memory with its backing.

// AddRead adds a read of a buffer.
func AddRead(id, handle, handleSize, address, size, backing int64) (int64, error) {
	return nothing(func() error {
		b, err := rdma.ParseBuffer(memory(handle, handleSize))
		if err != nil {
			return err
		}
		return object[*rdma.Action](id).Read(memory(address, size), b, rdma.Within(backingOf(backing)))
	})
}

// AddWrite is AddRead's twin.
func AddWrite(id, handle, handleSize, address, size, backing int64) (int64, error) {
	return nothing(func() error {
		b, err := rdma.ParseBuffer(memory(handle, handleSize))
		if err != nil {
			return err
		}
		return object[*rdma.Action](id).Write(b, memory(address, size), rdma.Within(backingOf(backing)))
	})
}

// AddArray adds a read of a tensor, or else a write. layout is that of an array, less its memory.
func AddArray(id, handle, handleSize, address, size, backing int64, read bool, layout string) (int64, error) {
	return nothing(func() error {
		return addArray(id, memory(handle, handleSize), array{Address: address, Size: size, Backing: backing}, read, layout, nil)
	})
}

// AddIndexed is AddArray with index lists, which are 64-bit numbers. One that is not given has one byte.
func AddIndexed(id, handle, handleSize, address, size, backing int64, read bool, layout string,
	dim, local, localSize, remote, remoteSize int64,
) (int64, error) {
	list := func(address, size int64) []int64 {
		if size == 1 {
			return nil
		}
		return append([]int64{}, slice[int64](address, size/8)...)
	}
	return nothing(func() error {
		indexes := &rdma.Indexes{Dim: int(dim), Local: list(local, localSize), Remote: list(remote, remoteSize)}
		return addArray(id, memory(handle, handleSize), array{Address: address, Size: size, Backing: backing}, read, layout, indexes)
	})
}

func addArray(id int64, handle []byte, at array, read bool, layout string, indexes *rdma.Indexes) error {
	remote, err := rdma.ParseTensor(handle)
	if err != nil {
		return err
	}
	local, err := parseLayout(layout)
	if err != nil {
		return err
	}
	local.Address, local.Size, local.Backing = at.Address, at.Size, at.Backing
	if read {
		return object[*rdma.Action](id).ReadArray(local.array(), remote, indexes)
	}
	return object[*rdma.Action](id).WriteArray(remote, local.array(), indexes)
}

// AddAtomic adds a fetch_add of the operand, or a compare_and_swap that stores it. The handle
// is a buffer's, or that of a tensor of one element.
func AddAtomic(id, handle, handleSize, address, size, backing int64, swaps bool, operand, compare int64) (int64, error) {
	return nothing(func() error {
		word, err := wordOf(memory(handle, handleSize))
		if err != nil {
			return err
		}
		action, within := object[*rdma.Action](id), rdma.Within(backingOf(backing))
		if swaps {
			return action.CompareAndSwap(word, memory(address, size), compare, operand, within)
		}
		return action.FetchAdd(word, memory(address, size), operand, within)
	})
}

func wordOf(handle []byte) (rdma.Buffer, error) {
	if wire.KindOf(handle) != wire.TensorHandle {
		return rdma.ParseBuffer(handle)
	}
	tensor, err := wire.ParseTensor(handle)
	if err != nil {
		return rdma.Buffer{}, err
	}
	word, err := shard.Word(&tensor)
	if err != nil {
		return rdma.Buffer{}, err
	}
	return rdma.ParseBuffer(word.Append(nil))
}

// AddSignal adds to a signal. It has no local memory.
func AddSignal(id, handle, handleSize, address, size, backing, add int64) (int64, error) { //nolint:revive // gopy needs every parameter named
	return number(func() (int64, error) {
		return withBuffer(handle, handleSize, func(b rdma.Buffer) (int64, error) { return 0, object[*rdma.Action](id).Signal(b, add) })
	})
}

// AddNotify adds a message. It has no local memory.
func AddNotify(id, handle, handleSize, address, size, backing, message, messageSize int64) (int64, error) { //nolint:revive // gopy needs every parameter named
	return number(func() (int64, error) {
		return withBuffer(handle, handleSize, func(b rdma.Buffer) (int64, error) {
			return 0, object[*rdma.Action](id).Notify(b, memory(message, messageSize))
		})
	})
}

// TrySubmit runs an action of one small operation at once if it can, and returns what [tried] does.
func TrySubmit(id int64) (int64, error) {
	return number(func() (int64, error) {
		action := object[*rdma.Action](id)
		return tried(action.TryRun(), action.Size()), nil
	})
}

// Submit starts an action.
func Submit(ticket int64, timeout float64, id int64) (int64, error) {
	return start(ticket, func() (*rdma.Transfer, error) { return object[*rdma.Action](id).Start(duration(timeout)) })
}
