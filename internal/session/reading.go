package session

import (
	"context"
	"slices"
	"time"

	"monarch_rdma/internal/model"
	"monarch_rdma/internal/wire"
)

// Reading is a holder's stay inside all of a model's gates, at one step of training.
type Reading struct {
	View *View // the documents of that step
	// Snapshots has the copy to read at each rank that serves those.
	Snapshots []wire.Snapshot

	visits *Visits
}

// Read is the function [Read] for a reader that makes its own plans.
func (m *Model) Read(ctx context.Context, deadline time.Time, read func(context.Context, *Reading) error) (int64, error) {
	return Read(ctx, m.gates(m.holder), deadline, func(v *Visits) error {
		view, err := m.viewAt(v.Context, v.gates, v.States)
		if err != nil {
			return err
		}
		return read(v.Context, &Reading{view, v.Snapshots, v})
	})
}

// Stamps returns each rank's.
func (r *Reading) Stamps() []wire.Stamp {
	stamps := make([]wire.Stamp, len(r.visits.States))
	for i, s := range r.visits.States {
		stamps[i] = s.Committed
	}
	return stamps
}

// Compare makes those of some comparisons that have not been made in this generation, and returns warnings.
func (r *Reading) Compare(ctx context.Context, comparisons []model.Comparison) ([]string, error) {
	return r.View.checks.compare(ctx, r.visits, comparisons)
}

// Newest returns the stamp of each rank's newest version, in one round trip. It is nil if some rank cannot say.
func (m *Model) Newest(ctx context.Context) ([]wire.Stamp, error) {
	gates := m.gates(m.holder)
	if slices.ContainsFunc(gates, func(g Gate) bool { return !g.Versions.HasModelService() }) {
		return nil, nil
	}
	states, err := retry(ctx, func() ([]wire.GateState, error) { return look(ctx, gates) })
	if err != nil {
		return nil, err
	}
	stamps := make([]wire.Stamp, len(states))
	for i, s := range states {
		if stamps[i] = s.Committed; gates[i].Versions.HasSnapshots() { // whose newest may be waiting for a copy
			stamps[i] = s.Next
		}
	}
	return stamps, nil
}
