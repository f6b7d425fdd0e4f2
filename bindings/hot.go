package bindings

import (
	"monarch_rdma/internal/panics"
	"monarch_rdma/pkg/rdma"
)

// Try does a small read, or else write, at once, and returns what [tried] does. After 0, [Transfer]
// says what is wrong. For onHeap, see [rdma.Manager.TryOnHeap].
func Try(read, onHeap bool, handle, handleSize, address, size int64) int64 {
	var metAgain error
	defer panics.Catch(&metAgain)
	var b rdma.Buffer
	var done bool
	switch local := memory(address, size); {
	case b.UnmarshalBinary(memory(handle, handleSize)) != nil:
	case onHeap:
		done = manager.TryOnHeap(read, local, &b)
	case read:
		done = manager.TryRead(local, b)
	default:
		done = manager.TryWrite(b, local)
	}
	return tried(done, min(size, int64(b.Size())))
}

// tried returns one more than the bytes of an operation that has been done at once, and otherwise 0.
func tried(done bool, bytes int64) int64 { return flag(done) * (bytes + 1) }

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
