package rdma

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Action is a batch of reads and writes, on any owners, that can be run any
// number of times. Its operations have no order, so it refuses one that would
// race with another in local memory. It is safe for concurrent use.
type Action struct {
	manager *Manager
	peer    func(*wire.Owner) *peer

	lastRoutes atomic.Uint32 // those of the latest inner run

	mu               sync.Mutex
	claims           claims
	count            int
	groups           []group // only ever appended to, so a copy is a snapshot
	index            map[groupKey]int
	staged           []staged
	atomics, signals []atomics
	atomicsIndex     map[atomicsKey]int
	marks            []*cuda.Mark
	// Runs take turns: last is the latest, and free is closed once all before it have ended.
	last *Transfer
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
	return &Action{manager: m, peer: m.peer, claims: newClaims(), index: map[groupKey]int{}}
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
	a.group(kind, h, &op).add(op)
	return nil
}

func (a *Action) group(kind wire.Kind, h *wire.Handle, op *transport.Op) *group {
	gpus := gpusOf(op, h.GPU)
	if last := len(a.groups) - 1; last >= 0 {
		if g := &a.groups[last]; g.peer.Owner == h.Owner && g.offers == h.Offers && g.kind == kind && g.peer.gpus == gpus {
			return g
		}
	}
	key := groupKey{a.peer(h.Owner).between(gpus), h.Offers, kind}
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

// runInner is Run as a step of another transfer.
func (a *Action) runInner(ctx context.Context) error {
	return run(ctx, func() (*Transfer, error) {
		t, err := a.start(NoTimeout, true)
		if err == nil {
			t.AfterEnd(func() { a.lastRoutes.Store(t.routes.Load()) })
		}
		return t, err
	})
}

// Start is [Action.Run] without the wait, for the operations added so far.
// Runs never overlap: a later one waits its turn, within its own timeout. If it
// times out or is cancelled before then, it sends nothing.
func (a *Action) Start(timeout time.Duration) (*Transfer, error) { return a.start(timeout, false) }

// TryRun is [Manager.TryRead] for an action of one small read or write. After false, use [Action.Start].
func (a *Action) TryRun() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.count != 1 || len(a.groups) != 1 || len(a.groups[0].ops) != 1 || len(a.marks) > 0 || !a.idle() {
		return false
	}
	g := &a.groups[0]
	return g.peer.try(g.kind, g.offers, g.ops[0])
}

// idle reports whether every run has ended. The caller holds a.mu.
func (a *Action) idle() bool {
	return a.last == nil || a.last.Ended() && (a.free == nil || isClosed(a.free))
}

// snapshot is the operations of one run. An action only ever appends.
type snapshot struct {
	groups  []group
	staged  []staged
	atomics []atomics
	allowed wire.Routes
}

// dispatch starts everything. After an abort, it only records the failures.
func (s *snapshot) dispatch(t *Transfer) {
	for _, g := range s.groups {
		t.dispatch(g, choice{offers: g.offers, allowed: s.allowed})
	}
	for i := range s.staged {
		t.runStaged(&s.staged[i])
	}
	for _, g := range s.atomics {
		t.runAtomics(g, s.allowed)
	}
}

func (a *Action) start(timeout time.Duration, inner bool) (*Transfer, error) {
	a.mu.Lock()
	t, err := a.manager.newTransfer(a.count, timeout)
	if err != nil {
		a.mu.Unlock()
		return nil, err
	}
	t.inner = inner
	work := snapshot{slices.Clone(a.groups), a.staged, slices.Clone(a.atomics), a.manager.routes()}
	if len(a.signals) > 0 {
		signals := snapshot{atomics: slices.Clone(a.signals), allowed: work.allowed}
		t.then = func() { signals.dispatch(t) }
	}
	before, earlier, marks := a.last, a.free, a.pendingMarks()
	if len(marks) == 0 && a.idle() {
		a.last, a.free = t, nil
		a.mu.Unlock()
		work.dispatch(t)
		t.detach()
		return t, nil
	}
	free := make(chan struct{})
	a.last, a.free = t, free
	a.mu.Unlock()

	// The turn comes when it does, even if this run has given up by then.
	panics.Go(func() {
		if earlier != nil {
			<-earlier
		}
		if before != nil {
			<-before.Done()
		}
		close(free)
	})
	queued := work
	t.spawn(func(ctx context.Context) []Failure {
		await(ctx, free)
		t.awaitMarks(ctx, marks)
		queued.dispatch(t)
		return nil
	})
	t.detach()
	return t, nil
}
