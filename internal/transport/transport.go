// Package transport is what the routes have in common: the interface that the
// manager drives them through, and the cutting of batches into pieces.
package transport

import (
	"context"
	"runtime"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/wire"
)

// A Dialer connects one route to an owner. An error of kind
// [fault.Unavailable] means that the route cannot serve this owner, and says why.
type Dialer func(ctx context.Context, peer *link.Peer) (Conn, error)

// Conn moves batches of contiguous ranges to and from one owner. It is safe
// for concurrent use.
type Conn interface {
	// Start takes on a job and sees it to its end, which may come before Start
	// returns. It never waits for the owner. An operation that fails with kind
	// [fault.Unavailable] is tried on the next route.
	Start(job *Job)
	// Help lends the caller's thread to a job for about limit at most. With a
	// limit of zero it says that the job is awaited, but not by a thread.
	Help(job *Job, limit time.Duration)
	// Cancel hurries the end of a job that has been aborted. The job still ends
	// only when its local memory is safe.
	Cancel(job *Job)
	// Broken reports whether the Conn has to be replaced by a new dial.
	Broken() bool
	// Close frees the Conn. Unless it is broken, its jobs have all ended.
	Close()
}

// GPUs says where the two sides of an operation lie. A Conn serves one such pair.
type GPUs struct{ Local, Remote wire.GPU }

// Immediate is a Conn that needs nobody's help for a small operation.
type Immediate interface {
	// Try does an operation of up to InlineSize, and reports whether it succeeded.
	// If not, a job will find out why. onHeap promises that touching its local memory cannot fault.
	Try(kind wire.Kind, op Op, onHeap bool) bool
}

// InlineSize is the most that is copied at the call, which takes about as long
// as waking a thread would.
const InlineSize = 256 << 10

// ErrAgain is the failure of an operation whose Conn broke through no fault of
// its own. It goes on over a new one.
var ErrAgain = fault.Errorf(fault.Failed, "the connection was lost")

// ErrLocalMemory is the failure of an operation whose local memory the kernel
// would not use.
var ErrLocalMemory = fault.Errorf(fault.Failed,
	"the local memory is no longer there, or not writable: it was unmapped or protected, or its file was truncated")

// Cores is how many cores this process may keep busy, its cgroup's quota included.
var Cores = runtime.GOMAXPROCS(0)
