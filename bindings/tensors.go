package bindings

import (
	"unsafe"

	"monarch_rdma/pkg/rdma"
)

// The functions here take what else they need as the id of a bytes object of
// 64-bit numbers. Those that add to an action all have the same parameters.

type numbers []int64

func numbersOf(id int64) numbers {
	b := bytesObject(id)
	return unsafe.Slice((*int64)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/8)
}

func (n *numbers) one() int64 { return n.take(1)[0] }

// take returns a copy, which is nil only for a negative count.
func (n *numbers) take(count int64) (taken []int64) {
	if count >= 0 {
		taken, *n = append([]int64{}, (*n)[:count]...), (*n)[count:]
	}
	return taken
}

// layout reads: offset, item size, dim, dimensions, shape, strides, and the length of the index or -1, then the index.
func (n *numbers) layout() rdma.Layout {
	l := rdma.Layout{Offset: n.one(), ItemSize: n.one(), Dim: int(n.one())}
	dims := n.one()
	l.Shape, l.Strides = n.take(dims), n.take(dims)
	l.Index = n.take(n.one())
	for i, index := range l.Index {
		if size := l.Shape[l.Dim]; -size <= index && index < 0 { // as in Python
			l.Index[i] += size
		}
	}
	return l
}

// AddTensor takes whether it reads, the local layout and the remote one.
func AddTensor(id, handle, address, size, backing, details int64) int64 {
	return withBuffer(handle, func(b rdma.Buffer) (int64, error) {
		n := numbersOf(details)
		read, local, remote := n.one() != 0, n.layout(), n.layout()
		if read {
			return 0, actions[id].ReadTensor(memory(address, size), local, b, remote, within(backing))
		}
		return 0, actions[id].WriteTensor(b, remote, memory(address, size), local, within(backing))
	})
}

// AddAtomic takes what to add, or what to compare and swap.
func AddAtomic(id, handle, address, size, backing, details int64) int64 {
	return withBuffer(handle, func(b rdma.Buffer) (int64, error) {
		n := numbersOf(details)
		if len(n) == 1 {
			return 0, actions[id].FetchAdd(b, memory(address, size), n[0], within(backing))
		}
		return 0, actions[id].CompareAndSwap(b, memory(address, size), n[0], n[1], within(backing))
	})
}

// AddSignal takes what to add.
func AddSignal(id, handle, address, size, backing, details int64) int64 { //nolint:revive // gopy needs every parameter named
	return withBuffer(handle, func(b rdma.Buffer) (int64, error) { return 0, actions[id].Signal(b, numbersOf(details)[0]) })
}

// buffersOf takes the ids of handles.
func buffersOf(id int64) (buffers []rdma.Buffer, err error) {
	for _, handle := range numbersOf(id) {
		b, err := rdma.ParseBuffer(bytesObject(handle))
		if err != nil {
			return nil, err
		}
		buffers = append(buffers, b)
	}
	return buffers, nil
}

func withBuffers(ticket, handles int64, start func([]rdma.Buffer) (*rdma.Transfer, error)) (state int64) {
	defer rescue(&state)
	buffers, err := buffersOf(handles)
	if err != nil {
		return fail(err)
	}
	t, err := start(buffers)
	if state, err = tickets.issue(ticket, t, err); err != nil {
		return fail(err)
	}
	return state
}

// DropAll starts dropping several buffers.
func DropAll(ticket int64, timeout float64, handles int64) int64 {
	return withBuffers(ticket, handles, func(buffers []rdma.Buffer) (*rdma.Transfer, error) {
		return manager.StartDropAll(buffers, duration(timeout))
	})
}

// SubmitVersioned starts an action as one read, or one update, of several versions.
func SubmitVersioned(ticket int64, timeout float64, id, write, handles int64) int64 {
	return withBuffers(ticket, handles, func(versions []rdma.Buffer) (*rdma.Transfer, error) {
		if write != 0 {
			return actions[id].StartWriteVersion(duration(timeout), versions...)
		}
		return actions[id].StartReadVersion(duration(timeout), versions...)
	})
}

// Await starts waiting until each of several counters has reached a value.
func Await(ticket int64, timeout float64, handles, atLeast int64) int64 {
	return withBuffers(ticket, handles, func(counters []rdma.Buffer) (*rdma.Transfer, error) {
		return manager.StartWaitAll(counters, atLeast, duration(timeout))
	})
}
