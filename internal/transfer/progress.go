package transfer

import (
	"fmt"
	"sync/atomic"

	"monarch_rdma/internal/wire"
)

// Progress is what a transfer and its steps have done so far.
type Progress struct {
	// Done is the bytes that have arrived. It goes down by whatever has to be sent again after a lost connection.
	Done    atomic.Int64
	total   atomic.Int64
	counter atomic.Pointer[func() (done, total int64)]
	routes  atomic.Uint32 // those that something has succeeded on, and from takenShift those that it has been given to
}

const takenShift = 8

// Expect starts the count of some bytes, or starts it again. None of them is on its way.
func (p *Progress) Expect(total int64) {
	if p.Done.Load() != 0 {
		p.Done.Store(0)
	}
	p.total.Store(total)
}

// CountWith has the bytes counted by f, for work whose steps move other bytes than it stands for.
func (p *Progress) CountWith(f func() (done, total int64)) { p.counter.Store(&f) }

// Bytes returns how many have arrived, and of how many.
func (p *Progress) Bytes() (done, total int64) {
	done, total = p.Done.Load(), p.total.Load()
	if f := p.counter.Load(); f != nil {
		done, total = (*f)()
	}
	return min(done, total), total
}

// explain adds to the cause of an abort how far the work has got.
func (p *Progress) explain(cause error) error {
	if done, total := p.Bytes(); total > 0 {
		return fmt.Errorf("%w at %d of %d bytes", cause, done, total)
	}
	return cause
}

// Routes returns those that something has succeeded on, as [Counted] has them.
func (p *Progress) Routes() wire.Routes { return wire.Routes(p.routes.Load()) }

// Take notes that some work has been given to routes.
func (p *Progress) Take(routes wire.Routes) { p.routes.Or(uint32(asCounted(routes)) << takenShift) }

// Taken is Routes with those on which nothing has ended yet.
func (p *Progress) Taken() wire.Routes {
	all := p.routes.Load()
	return wire.Routes(all | all>>takenShift)
}

// asCounted has [wire.Memory] stand for all of [wire.SameHost].
func asCounted(routes wire.Routes) wire.Routes {
	if routes&wire.SameHost != 0 {
		return routes&^wire.SameHost | wire.Memory
	}
	return routes
}
