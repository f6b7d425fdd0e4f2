// Package region keeps an owner's exposed memory: who may touch it, who is
// touching it now, and when it is safe to let go.
package region

import (
	"sync/atomic"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/wire"
)

// revokedBit shares a word with the lease count, so that taking a lease and
// seeing that it is allowed are one step.
const revokedBit = 1 << 30

// Region is one exposed buffer. Its exported fields never change.
type Region struct {
	ID     wire.BufferID
	Key    wire.Key
	Data   []byte
	GPU    *cuda.Device // nil unless Data is on one, where the CPU may not touch it
	Access wire.Access
	Offers wire.Routes

	remappable bool // Data is on a GPU, and may at times have no pages
	state      atomic.Int32
	onRelease  func(wire.BufferID)
	revocation *Revocation // made by the first Drop, under Table.mu
}

// acquire takes a lease, unless a Drop has begun: so a Drop waits only for
// leases that already exist.
func (r *Region) acquire() bool {
	for {
		state := r.state.Load()
		if state&revokedBit != 0 {
			return false
		}
		if r.state.CompareAndSwap(state, state+1) {
			return true
		}
	}
}

// Release ends a lease taken by [Table.Acquire].
func (r *Region) Release() { r.state.Add(-1) }

// Leased reports whether any lease is held.
func (r *Region) Leased() bool { return r.state.Load()&^revokedBit != 0 }
