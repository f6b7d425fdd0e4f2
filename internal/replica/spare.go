package replica

import (
	"context"
	"slices"

	"monarch_rdma/internal/elements"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/transport"
)

// spare is the store that a fetch fills. It is in host memory, and is made on first use.
type spare struct {
	store
	release []func()
}

func (r *Replica) makeSpare() error {
	if r.spare.memories != nil {
		return nil
	}
	bytes, free, err := r.host.NewShared(max(r.plan.spareSize, 1))
	if err != nil {
		return err
	}
	backing := transport.NewBacking(bytes)
	r.spare.memories, r.spare.stale = []session.Memory{{Bytes: bytes, Backing: backing}}, []bool{false}
	r.spare.release = []func(){free, backing.Release}
	if at := slices.IndexFunc(r.state.memories, func(m session.Memory) bool { return m.Backing.Device() != nil }); at >= 0 {
		if unpin, err := r.state.memories[at].Backing.Device().Pin(bytes); err == nil { // without that, applying is only slower
			r.spare.release = append(r.spare.release, unpin)
		}
	}
	return nil
}

func (r *Replica) freeSpare() {
	r.withdraw(&r.spare.store)
	for _, release := range slices.Backward(r.spare.release) {
		release()
	}
	r.spare.memories, r.spare.stale, r.spare.release = nil, nil, nil
	r.setHeld(&r.spare.store, held{})
}

// ErrNotFetched is the error of an apply that has no version to put in place, though there
// has been a fetch.
var ErrNotFetched = fault.Errorf(fault.Failed, "what was fetched does not fit the state, which has changed since: pull, or fetch again")

// Apply puts in place what the last fetch has found, and returns its version. It waits for nobody.
func (r *Replica) Apply(ctx context.Context) (int64, error) {
	select {
	case r.turn <- struct{}{}:
		defer r.endTurn()
	default:
		return 0, fault.Errorf(fault.Invalid, "cannot apply while a pull or a fetch is under way: wait for it first")
	}
	from := r.fetched
	switch {
	case r.closed.Err() != nil:
		return 0, errClosed
	case from == nil:
		return 0, fault.Errorf(fault.Invalid, "there is nothing to apply: each apply follows a fetch that has succeeded")
	case !from.held.valid || slices.Contains(from.stale, true):
		return 0, ErrNotFetched
	}
	if from != &r.state && !r.state.holds(from.held.stamps) {
		if err := r.copySpare(ctx); err != nil {
			return 0, err
		}
	}
	r.fetched = nil
	return from.held.number, nil
}

func (r *Replica) copySpare(ctx context.Context) error {
	defer r.checkIn()
	needed := r.state.needs(r.plan, r.spare.held.stamps)
	r.setHeld(&r.state, held{})
	for _, w := range r.plan.waves {
		jobs := make([]elements.Job, 0, len(w.moves))
		for _, m := range w.moves {
			if needed(m) {
				to, from := r.state.viewAt(m, m.views[inState], m.itemSize), r.spare.viewAt(m, m.views[inSpare], m.itemSize)
				jobs = append(jobs, elements.Job{Shape: m.shape, To: to, From: from})
			}
		}
		if err := elements.CopyAll(ctx, jobs); err != nil {
			return err
		}
	}
	clear(r.state.stale)
	r.setHeld(&r.state, r.spare.held)
	return nil
}
