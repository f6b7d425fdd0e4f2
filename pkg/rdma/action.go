package rdma

import (
	"context"
	"sync"
	"time"

	"monarch_rdma/internal/atomics"
	"monarch_rdma/internal/claim"
	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/inbox"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/plan"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/wire"
)

// Action is a batch of reads and writes, on any owners, that can be run any
// number of times. Its operations have no order, so it refuses one that would
// race with another in local memory. It is safe for concurrent use.
type Action struct {
	manager *Manager
	// privateLink, if not nil, gives the links that it uses in place of the manager's.
	privateLink func(*wire.Owner) *ownerLink

	mu               sync.Mutex
	claims           claim.Set
	count            int
	subject          transfer.Subject
	blocks           plan.Batch
	atomics, signals atomics.Batch
	messages         inbox.Batch
	rider            *rider // if it has just one signal or message
	marks            []*cuda.Mark
	backings         *backings // for the operations that came without one
	// unreported is the failure of an atomic that TryRun has applied. The next start returns it, and does not repeat that.
	unreported error
	// Runs take turns. last is the latest. If it had to wait, lastTurn is closed once all
	// before it have ended.
	last     *Transfer
	lastTurn chan struct{}
}

// NewAction returns an empty action.
func (m *Manager) NewAction() *Action { return &Action{manager: m, claims: claim.NewSet()} }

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
	backing, err := backingOf(local, options)
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	var bound plan.Bound
	if err := a.manager.bind(&bound, &plan.Block{Index: a.count, Kind: kind, Memory: local, Backing: backing}, plan.Source{Buffer: h}); err != nil {
		return err
	}
	if err := a.claims.Claim(claim.Of(local), kind == wire.Read); err != nil {
		return err
	}
	a.addBlock(h.Owner, &bound)
	return nil
}

// addBlock adds one whose memory has been claimed. The caller holds a.mu.
func (a *Action) addBlock(owner *wire.Owner, block *plan.Bound) {
	block.EnsureBacking(a.newBacking)
	if a.privateLink != nil {
		a.blocks.Add(a.privateLink(owner).blocks, block)
	} else {
		a.blocks.Add(a.manager.link(owner).blocks, block)
	}
	a.added(block.Kind().String(), owner)
}

// added counts an operation. The caller holds a.mu.
func (a *Action) added(operation string, owner *wire.Owner) {
	a.count++
	a.subject.Add(operation, owner)
}

// Size returns how many bytes a run moves, as [Transfer.Progress] counts them.
func (a *Action) Size() int64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.size()
}

func (a *Action) size() int64 { return a.blocks.Size() + a.atomics.Size() }

// Run runs every operation, and returns when all have ended. If some fail the
// others still run, and the error is a [*TransferError].
func (a *Action) Run(ctx context.Context) error {
	return run(ctx, func() (*Transfer, error) { return a.Start(NoTimeout) })
}

// Start is [Action.Run] without the wait, for the operations added so far.
// Runs never overlap: a later one waits its turn, within its own timeout. If it
// times out or is cancelled before then, it sends nothing.
func (a *Action) Start(timeout time.Duration) (*Transfer, error) {
	return a.start(func(t *transfer.Transfer) error {
		err := a.manager.transfers.Begin(t, a.count, timeout)
		if err == nil {
			t.Progress().Expect(a.size())
		}
		return err
	})
}

// runAsStep is Run as a step of the transfer that ctx belongs to.
func (a *Action) runAsStep(ctx context.Context) error {
	_, err := step(ctx, func() (*Transfer, error) {
		return a.start(func(t *transfer.Transfer) error { return a.manager.transfers.BeginStep(t, a.count, transfer.From(ctx)) })
	})
	return err
}

// TryRun is [Manager.TryRead] for an action of one small read, write or atomic. After false, use [Action.Start].
func (a *Action) TryRun() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.count != 1 || len(a.marks) > 0 || !a.idle() || a.unreported != nil || a.manager.transfers.Closed() {
		return false
	}
	if a.atomics.Empty() {
		return a.blocks.Try()
	}
	applied, err := a.atomics.Try(a.manager.routes())
	if a.unreported = err; !applied || err != nil {
		return false
	}
	a.manager.transfers.Stats.Add(wire.Memory, 1, counter.WordSize)
	return true
}

// idle reports whether every run has ended. The caller holds a.mu.
func (a *Action) idle() bool {
	return a.last == nil || a.last.Ended() && (a.lastTurn == nil || isClosed(a.lastTurn))
}

// snapshot is the operations of one run, but for its signals and messages.
type snapshot struct {
	blocks  plan.Batch
	atomics atomics.Batch
	allowed wire.Routes
}

func (s *snapshot) start(t *blockTransfer) {
	t.run.Start(&t.core, &s.blocks, s.allowed)
	s.atomics.Start(&t.core, s.allowed)
}

// start starts a run. begin makes its transfer ready, and is called with a.mu held.
func (a *Action) start(begin func(*transfer.Transfer) error) (*Transfer, error) {
	t := new(blockTransfer)
	a.mu.Lock()
	err := a.unreported
	if a.unreported = nil; err == nil {
		err = begin(&t.core)
	}
	if err != nil {
		a.mu.Unlock()
		return nil, err
	}
	defer t.core.DetachAs(a.subject)
	work := snapshot{a.blocks.Snapshot(), a.atomics.Snapshot(), a.manager.routes()}
	a.planEnding(t, work.allowed)
	if marks := a.pendingMarks(); len(marks) > 0 || !a.idle() {
		a.enqueue(t, work, marks)
		a.mu.Unlock()
		return &t.Transfer, nil
	}
	a.last, a.lastTurn = &t.Transfer, nil
	a.mu.Unlock()
	work.start(t)
	return &t.Transfer, nil
}

// enqueue starts a run once those before it have ended, and the GPU has reached the marks.
// The caller holds a.mu.
func (a *Action) enqueue(t *blockTransfer, work snapshot, marks []*cuda.Mark) {
	previous, previousTurn, turn := a.last, a.lastTurn, make(chan struct{})
	a.last, a.lastTurn = &t.Transfer, turn
	// This goes on even if the run gives up waiting, since later runs wait for its turn too.
	panics.Go(func() {
		if previousTurn != nil {
			<-previousTurn
		}
		if previous != nil {
			<-previous.Done()
		}
		close(turn)
	})
	t.core.Spawn(func(ctx context.Context) []fault.Failure {
		await(ctx, turn)
		awaitMarks(ctx, marks)
		work.start(t) // which after an abort only records the failures
		return nil
	})
}
