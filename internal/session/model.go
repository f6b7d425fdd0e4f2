package session

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/model"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// A Holder is what sessions need of the process that they run in.
type Holder interface {
	// Client returns the session with an owner.
	Client(*wire.Owner) *Client
	// NewBatch returns an empty batch.
	NewBatch() Batch
	// Disposable returns a holder with ids of its own, which the owners can ban. Its
	// batches use only routes that an owner can cut.
	Disposable() (_ Holder, closeAll func())
}

// A Batch is copies that run together, any number of times.
type Batch interface {
	// Add takes the copies of one tensor, or refuses them all.
	Add(kind wire.Kind, copies []shard.Copy, local Memory) error
	// Run runs the copies as a step of the transfer that ctx belongs to.
	Run(ctx context.Context) error
	// Size returns how many bytes that moves.
	Size() int64
	Release()
}

// Memory is where a local tensor lies.
type Memory struct {
	Bytes   []byte
	Backing *transport.Backing
}

// Model is a holder's view of all the ranks of one model. It is safe for concurrent use.
type Model struct {
	holder Holder
	latest atomic.Pointer[View]
}

// View is a model's documents, its ranks' tables and outlines, at one time. It is immutable.
type View struct {
	wire.Model
	Merged *model.Merged

	checks *checks // shared by the views that have the same tables
}

// checks is what has been found out by comparing hashes, which is done once for each generation.
type checks struct {
	mu        sync.Mutex
	compared  map[[2]string]bool // by the two keys of a [model.Comparison]
	differing map[string]bool    // replaced, and never changed
}

func newView(m wire.Model, merged *model.Merged) *View {
	return &View{m, merged, &checks{compared: map[[2]string]bool{}}}
}

// Open connects nothing yet. merged is the handle's tables.
func Open(holder Holder, handle wire.Model, merged *model.Merged) *Model {
	m := &Model{holder: holder}
	m.latest.Store(newView(handle, merged))
	return m
}

// Latest returns the newest documents that are known here.
func (m *Model) Latest() *View { return m.latest.Load() }

func (m *Model) gates(holder Holder) []Gate {
	ranks := m.Latest().Ranks
	gates := make([]Gate, len(ranks))
	for i := range ranks {
		gates[i] = Gate{holder.Client(ranks[i].Versions.Owner), &ranks[i].Versions}
	}
	return gates
}

// viewAt returns the documents that the ranks have in those states, and fetches those that are new.
func (m *Model) viewAt(ctx context.Context, gates []Gate, states []wire.GateState) (*View, error) {
	old := m.Latest()
	var stale []int
	newTables := false
	for i, s := range states {
		r := &old.Ranks[i]
		if s.Table != 0 && (s.Table != r.Table.Generation || s.Outline != r.Outline.Generation) {
			stale, newTables = append(stale, i), newTables || s.Table != r.Table.Generation
		}
	}
	if stale == nil {
		return old, nil
	}
	view := *old
	view.Ranks = slices.Clone(old.Ranks)
	err := inParallel(ctx, len(stale), len(stale), func(ctx context.Context, n int) error {
		i := stale[n]
		return gates[i].Client.update(ctx, &view.Ranks[i], &states[i])
	})
	if err == nil && newTables {
		var merged *model.Merged
		merged, err = model.Merge(model.Tables(&view.Model))
		view = *newView(view.Model, merged)
	}
	if err != nil {
		return nil, err
	}
	m.latest.Store(&view)
	return &view, nil
}

// update brings a rank's documents to the generations that its gate has reported.
func (c *Client) update(ctx context.Context, r *wire.Rank, state *wire.GateState) error {
	if state.Table != r.Table.Generation {
		encoded, err := c.fetch(ctx, wire.Fetch{Gate: r.Versions.Range, Generation: state.Table}, wire.MaxTableSize)
		if err != nil {
			return err
		}
		if r.Table, err = wire.ParseTable(encoded); err != nil {
			return err
		}
		if r.Table.Generation != state.Table || !r.Table.OwnedBy(r.Versions.Owner) {
			return fmt.Errorf("%w: %s sent another's table", wire.ErrProtocol, r.Versions.Owner)
		}
	}
	if state.Outline == r.Outline.Generation {
		return nil
	}
	text, err := c.fetch(ctx, wire.Fetch{Gate: r.Versions.Range, Generation: state.Outline, Outline: true}, wire.MaxOutline)
	r.Outline = wire.Outline{Generation: state.Outline, Text: string(text)}
	return err
}

// look returns the state of each gate that has the model service.
func look(ctx context.Context, gates []Gate) ([]wire.GateState, error) {
	states := make([]wire.GateState, len(gates))
	return states, inParallel(ctx, len(gates), len(gates), func(ctx context.Context, i int) (err error) {
		if gates[i].Versions.HasModelService() {
			states[i], err = gates[i].Client.look(ctx, &gates[i].Versions.Range)
		}
		return err
	})
}

// Refresh makes [Model.Latest] what the ranks have now, without waiting at their gates.
func (m *Model) Refresh(ctx context.Context) error {
	gates := m.gates(m.holder)
	_, err := retry(ctx, func() (*View, error) {
		states, err := look(ctx, gates)
		if err != nil {
			return nil, err
		}
		return m.viewAt(ctx, gates, states)
	})
	return err
}

// Wait returns the version that every rank has caught up with, once that is atLeast or more.
// Every rank has to have the model service. waitFor waits until one rank's own version is.
func (m *Model) Wait(ctx context.Context, atLeast int64, waitFor func(versions *wire.Handle, atLeast int64) error) (int64, error) {
	for gates := m.gates(m.holder); ; {
		states, err := retry(ctx, func() ([]wire.GateState, error) { return look(ctx, gates) })
		if err != nil {
			return 0, err
		}
		slowest, version := gate.Slowest(states)
		if version >= atLeast {
			return version, nil
		}
		if err := waitFor(gates[slowest].Versions, states[slowest].Committed.Version+1); err != nil {
			return 0, err
		}
	}
}
