package bindings

import (
	"monarch_rdma/internal/panics"
	"monarch_rdma/pkg/rdma"
)

// Try returns 1 if it has done a small read, or else write, at once. After 0, [Transfer] says
// what is wrong. For onHeap, see [rdma.Manager.TryOnHeap].
func Try(read, onHeap bool, handle, handleSize, address, size int64) int64 {
	var metAgain error
	defer panics.Catch(&metAgain)
	var b rdma.Buffer
	switch local := memory(address, size); {
	case b.UnmarshalBinary(memory(handle, handleSize)) != nil:
		return 0
	case onHeap:
		return flag(manager.TryOnHeap(read, local, &b))
	case read:
		return flag(manager.TryRead(local, b))
	default:
		return flag(manager.TryWrite(b, local))
	}
}

// NewAction returns an empty action.
func NewAction() int64 { return objects.add(manager.NewAction()) }

// Wait returns a ticket's state after waiting up to some seconds for its end. Zero seconds
// say that no thread is going to wait for it.
func Wait(id int64, seconds float64) int64 {
	return attend(id, func(o operation) { o.Poll(duration(seconds)) })
}

// Glance returns a ticket's state after [rdma.Transfer.Glance].
func Glance(id int64) int64 { return attend(id, func(o operation) { o.Glance() }) }

// WaitForEvents returns once there is something for [TakeEvents] or [NextReleased].
func WaitForEvents() int64 {
	<-events.ready
	return 0
}

// NextReleased returns the id of a buffer whose memory nothing can touch any more, or zero.
func NextReleased() int64 {
	events.mu.Lock()
	defer events.mu.Unlock()
	last := len(events.released) - 1
	if last < 0 {
		return 0
	}
	id := events.released[last]
	events.released = events.released[:last]
	return id
}
