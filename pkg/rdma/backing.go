package rdma

import (
	"runtime"
	"sync"

	"monarch_rdma/internal/transport"
)

// Backing stands for one allocation of local memory. Over ibverbs, transfers
// [Within] it share one registration, where others register their memory each
// time. It grants no remote access, and does not keep the memory alive.
type Backing struct{ backing *transport.Backing }

// NewBacking describes an allocation. It has to be released before, or as soon
// as, the memory is freed or its pages are replaced.
func NewBacking(allocation []byte) Backing { return Backing{transport.NewBacking(allocation)} }

// Release ends the registrations, once the transfers using them have ended.
func (b Backing) Release() {
	if b.backing != nil {
		b.backing.Release()
	}
}

// An Option adjusts one operation.
type Option struct{ backing *transport.Backing }

// Within says which allocation an operation's local memory lies in.
func Within(b Backing) Option { return Option(b) }

func backingOf(local []byte, options []Option) (backing *transport.Backing, err error) {
	for _, option := range options {
		if len(local) == 0 || option.backing == nil {
			continue
		}
		if backing = option.backing; !backing.Contains(local) {
			return nil, invalid("the local memory does not lie within its Backing")
		}
	}
	return backing, nil
}

// backings is those that an action has made itself. It is apart from the action, so that they
// can be released when that is garbage.
type backings struct {
	sync.Mutex
	all []*transport.Backing
}

func (b *backings) release() {
	b.Lock()
	defer b.Unlock()
	for _, backing := range b.all {
		backing.Release()
	}
	b.all = nil
}

// newBacking is called with a.mu held.
func (a *Action) newBacking(local []byte) *transport.Backing {
	if a.backings == nil {
		a.backings = new(backings)
		runtime.AddCleanup(a, (*backings).release, a.backings)
	}
	a.backings.Lock()
	defer a.backings.Unlock()
	backing := transport.NewBacking(local)
	a.backings.all = append(a.backings.all, backing)
	return backing
}

// Release ends the registrations that the action keeps for its next run, without
// waiting for the garbage collector to. The action can still be run.
func (a *Action) Release() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.backings != nil {
		a.backings.release()
	}
}
