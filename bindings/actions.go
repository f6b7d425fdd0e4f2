package bindings

import (
	"monarch_rdma/internal/panics"
	"monarch_rdma/pkg/rdma"
)

// The GIL guards these: no function here releases it.
var (
	actions    = map[int64]*rdma.Action{}
	lastAction int64
)

// NewAction returns the id of an empty action.
func NewAction() int64 {
	lastAction++
	actions[lastAction] = manager.NewAction()
	return lastAction
}

// FreeAction lets go of an action. Its submits go on.
func FreeAction(id int64) int64 {
	actions[id].Release()
	delete(actions, id)
	return 0
}

// AddRead adds a read to an action.
func AddRead(id, handle, address, size, backing int64) int64 {
	return withBuffer(handle, func(b rdma.Buffer) (int64, error) {
		return 0, actions[id].Read(memory(address, size), b, within(backing))
	})
}

// AddWrite adds a write to an action.
func AddWrite(id, handle, address, size, backing int64) int64 {
	return withBuffer(handle, func(b rdma.Buffer) (int64, error) {
		return 0, actions[id].Write(b, memory(address, size), within(backing))
	})
}

// TrySubmit is Try for an action.
func TrySubmit(id int64) (done int64) {
	var panicked error // the usual call will meet it too
	defer panics.Catch(&panicked)
	return flag(actions[id].TryRun())
}

// Submit starts an action, as Read does a read.
func Submit(ticket int64, timeout float64, id int64) (state int64) {
	defer rescue(&state)
	t, err := actions[id].Start(duration(timeout))
	if state, err = tickets.issue(ticket, t, err); err != nil {
		return fail(err)
	}
	return state
}
