package replica

import (
	"context"
	"slices"
	"time"

	"monarch_rdma/internal/session"
)

// Pull fills the state with the newest version. The result has no view if that was held already.
// The owners keep its places until the deadline, unless that is zero.
func (r *Replica) Pull(ctx context.Context, deadline time.Time) (session.Result, error) {
	return r.bring(ctx, deadline, &r.state)
}

// Fetch is Pull into spare memory.
func (r *Replica) Fetch(ctx context.Context, deadline time.Time) (session.Result, error) {
	return r.bring(ctx, deadline, &r.spare.store)
}

// Check is Pull that touches no memory. Its version is -1 unless the state holds the newest.
func (r *Replica) Check(ctx context.Context, _ time.Time) (session.Result, error) {
	if err := r.takeTurn(ctx); err != nil {
		return session.Result{}, err
	}
	defer r.endTurn()
	s, err := r.withNewest(ctx, &r.state)
	if s == nil {
		return session.Result{Version: -1}, err
	}
	r.found(s, s)
	return session.Result{Version: s.held.number}, nil
}

// withNewest returns the first of some stores that holds the owners' newest version, or nil.
func (r *Replica) withNewest(ctx context.Context, stores ...*store) (*store, error) {
	if stores = slices.DeleteFunc(stores, func(s *store) bool { return !s.holds(s.held.stamps) }); len(stores) == 0 {
		return nil, nil
	}
	newest, err := r.model.Newest(ctx)
	if at := slices.IndexFunc(stores, func(s *store) bool { return s.holds(newest) }); at >= 0 {
		return stores[at], nil
	}
	return nil, err
}

func (r *Replica) bring(ctx context.Context, deadline time.Time, target *store) (result session.Result, err error) {
	if err := r.takeTurn(ctx); err != nil {
		return result, err
	}
	defer r.endTurn()
	s, err := r.withNewest(ctx, target, &r.state)
	if err != nil {
		return result, err
	}
	if s != nil {
		r.found(target, s)
		return session.Result{Version: s.held.number}, nil
	}
	defer r.entering(&err)()
	routes, err := r.routes(ctx)
	if err != nil {
		return result, err
	}
	var f *fill
	result.Version, err = r.model.Read(ctx, deadline, func(ctx context.Context, reading *session.Reading) error {
		if err := r.planFor(reading.View); err != nil {
			return err
		}
		warnings, err := reading.Compare(ctx, r.plan.comparisons)
		if result.View, result.Warnings = reading.View, append(result.Warnings, warnings...); err != nil {
			return err
		}
		if f, err = r.newFill(reading, routes, target); err != nil {
			return err
		}
		r.host.CountWith(ctx, f.progress)
		r.filling(f, routes)
		return f.run(ctx)
	})
	if err != nil {
		if !target.held.valid {
			r.stopOfferingFrom(target)
		}
		return result, err
	}
	clear(target.stale)
	r.setHeld(target, held{valid: true, number: result.Version, stamps: f.stamps})
	r.found(target, target)
	f.record(result.Version)
	return result, nil
}

// found notes which store has the newest version, after a pull or a fetch.
func (r *Replica) found(target, has *store) {
	if target.where == inSpare || r.fetched != nil {
		r.fetched = has
	}
}
