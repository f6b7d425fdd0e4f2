package bindings

import (
	"sync"

	"monarch_rdma/pkg/rdma"
)

var actions = struct {
	sync.Mutex
	last int64
	byID map[int64]*rdma.Action
}{byID: map[int64]*rdma.Action{}}

func action(id int64) *rdma.Action {
	actions.Lock()
	defer actions.Unlock()
	return actions.byID[id]
}

// NewAction returns the id of an empty action.
func NewAction() int64 {
	actions.Lock()
	defer actions.Unlock()
	actions.last++
	actions.byID[actions.last] = manager.NewAction()
	return actions.last
}

// FreeAction lets go of an action. Its submits go on.
func FreeAction(id int64) int64 {
	actions.Lock()
	defer actions.Unlock()
	delete(actions.byID, id)
	return 0
}

// AddRead adds a read to an action.
func AddRead(id, handle, length, address, size int64) int64 {
	return withBuffer(handle, length, func(b rdma.Buffer) (int64, error) { return 0, action(id).Read(memory(address, size), b) })
}

// AddWrite adds a write to an action.
func AddWrite(id, handle, length, address, size int64) int64 {
	return withBuffer(handle, length, func(b rdma.Buffer) (int64, error) { return 0, action(id).Write(b, memory(address, size)) })
}

// Submit starts an action, as Read does a read.
func Submit(ticket int64, timeout float64, id int64) (state int64) {
	defer rescue(&state)
	t, err := action(id).Start(duration(timeout))
	if state, err = tickets.issue(ticket, t, err); err != nil {
		return fail(err)
	}
	return state
}
