package rdma

import (
	"context"
	"runtime"
	"sync"
	"time"

	"monarch_rdma/internal/guard"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Action is a batch of reads and writes, on any owners, that can be run any
// number of times. Its operations have no order, so it refuses one that would
// race with another in local memory. It is safe for concurrent use.
type Action struct {
	manager *Manager

	mu     sync.Mutex
	claims claims
	count  int
	groups []group // only ever appended to, so a copy is a snapshot
	index  map[groupKey]int
	// free is closed when every run so far has ended; nil means that they have.
	free chan struct{}
	// backings cache registrations for the operations that came without one.
	backings *backings
}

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

// NewAction returns an empty action.
func (m *Manager) NewAction() *Action {
	return &Action{manager: m, claims: newClaims(), index: map[groupKey]int{}}
}

// Read adds a read of the buffer into the start of dst, and claims all of dst
// for writing. On an error the action is as it was.
func (a *Action) Read(dst []byte, src Buffer, options ...Option) error {
	return a.add(wire.Read, &src.handle, dst, options)
}

// Write adds a write of src to the start of the buffer, and claims src for
// reading. On an error the action is as it was.
func (a *Action) Write(dst Buffer, src []byte, options ...Option) error {
	return a.add(wire.Write, &dst.handle, src, options)
}

func (a *Action) add(kind wire.Kind, h *wire.Handle, local []byte, options []Option) error {
	op, err := a.manager.newOp(kind, h, local, options)
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.claims.claim(spanOf(local), kind == wire.Read); err != nil {
		return err
	}
	if op.Backing == nil && h.Offers&wire.Verbs != 0 && len(op.Local) > 0 {
		op.Backing = a.newBacking(op.Local)
	}
	op.Index = a.count
	a.count++
	a.group(kind, h).add(op)
	return nil
}

func (a *Action) group(kind wire.Kind, h *wire.Handle) *group {
	if last := len(a.groups) - 1; last >= 0 {
		if g := &a.groups[last]; g.peer.Owner == h.Owner && g.offers == h.Offers && g.kind == kind {
			return g
		}
	}
	key := groupKey{a.manager.peer(h.Owner), h.Offers, kind}
	index, ok := a.index[key]
	if !ok {
		index = len(a.groups)
		a.groups, a.index[key] = append(a.groups, group{groupKey: key}), index
	}
	return &a.groups[index]
}

// Run runs every operation, and returns when all have ended. If some fail the
// others still run, and the error is a [*TransferError].
func (a *Action) Run(ctx context.Context) error {
	return run(ctx, func() (*Transfer, error) { return a.Start(NoTimeout) })
}

// Start is [Action.Run] without the wait, for the operations added so far.
// Runs never overlap: a later one waits its turn, within its own timeout.
func (a *Action) Start(timeout time.Duration) (*Transfer, error) {
	a.mu.Lock()
	t, err := a.manager.newTransfer(a.count, timeout)
	if err != nil {
		a.mu.Unlock()
		return nil, err
	}
	groups, allowed := append([]group(nil), a.groups...), a.manager.routes()
	turn, next := a.free, make(chan struct{})
	a.free = next
	a.mu.Unlock()

	dispatch := func() {
		for _, g := range groups {
			t.dispatch(g, choice{offers: g.offers, allowed: allowed})
		}
	}
	if turn == nil || isClosed(turn) {
		t.AfterEnd(func() { close(next) })
		dispatch()
	} else {
		t.hold()
		guard.Go(func() {
			await(t.context(), turn)
			dispatch() // after an abort, this only records the failures
			t.release()
			<-turn
			t.AfterEnd(func() { close(next) })
		})
	}
	t.detach()
	return t, nil
}
