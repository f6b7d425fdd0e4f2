package counter

import (
	"context"
	"slices"
	"sync"
	"time"

	"monarch_rdma/internal/region"
	"monarch_rdma/internal/wire"
)

// gate keeps the readers of some buffers apart from their updates, and counts
// the updates. The two take turns: an update waits for the readers inside and
// stops new ones, and those are all let in before the next update.
type gate struct {
	server *Server
	region *region.Region // holds the version

	mu      sync.Mutex
	version int64
	torn    bool // an update failed partway, so nobody reads until one succeeds
	closed  bool
	writer  *Turn
	readers map[*Turn]struct{}
	queued  map[*Turn]struct{} // readers
	writers []*Turn
}

// Turn is one reader's or writer's place at a gate.
type Turn struct {
	gate     *gate
	write    bool
	atLeast  int64
	admitted chan struct{} // also closed if the gate is

	// Guarded by gate.mu.
	version int64
	begun   bool
}

// AddGate makes a region from [NewWord] the version of a gate.
func (s *Server) AddGate(r *region.Region) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gates[r.ID] = &gate{server: s, region: r, readers: map[*Turn]struct{}{}, queued: map[*Turn]struct{}{}}
}

// Request takes a place at a gate. A reader is let in at a version of atLeast or more.
func (s *Server) Request(counter *wire.Range, write bool, atLeast int64) (*Turn, wire.Standing, wire.Status) {
	s.mu.Lock()
	g := s.gates[counter.ID]
	s.mu.Unlock()
	if g == nil || !g.region.Key.Equal(&counter.Key) {
		return nil, wire.Standing{}, wire.Unknown
	}
	t := &Turn{gate: g, write: write, atLeast: atLeast, admitted: make(chan struct{})}
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.closed:
		return nil, wire.Standing{}, wire.Unknown
	case write:
		g.writers = append(g.writers, t)
	default:
		g.queued[t] = struct{}{}
	}
	if g.admit(false); t.inside() {
		return t, wire.Standing{Version: t.version, Inside: true}, wire.OK
	}
	return t, wire.Standing{Version: max(g.version+1, atLeast)}, wire.OK
}

// OpenToWriters reports whether holders may update what a gate guards.
func (t *Turn) OpenToWriters() bool { return t.gate.region.Access&wire.Droppable != 0 }

func (t *Turn) inside() bool {
	_, reading := t.gate.readers[t]
	return reading || t.gate.writer == t
}

func (g *gate) admit(readersTurn bool) {
	if g.writer != nil || g.closed {
		return
	}
	if !g.torn && (readersTurn || len(g.writers) == 0) {
		for t := range g.queued {
			if t.atLeast <= g.version {
				delete(g.queued, t)
				g.readers[t], t.version = struct{}{}, g.version
				close(t.admitted)
			}
		}
	}
	if len(g.readers) == 0 && len(g.writers) > 0 {
		g.writer, g.writers = g.writers[0], g.writers[1:]
		g.writer.version = g.version
		close(g.writer.admitted)
	}
}

func (g *gate) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for t := range g.queued {
		close(t.admitted)
	}
	for _, t := range g.writers {
		close(t.admitted)
	}
	g.closed, g.queued, g.writers = true, nil, nil
}

// Await waits to be let in. A writer that has waited out its patience puts the
// readers out, and they start again.
func (t *Turn) Await(ctx context.Context, patience time.Duration) (wire.Standing, wire.Status) {
	g := t.gate
	if t.write {
		defer time.AfterFunc(patience, func() {
			g.mu.Lock()
			defer g.mu.Unlock()
			if slices.Contains(g.writers, t) {
				clear(g.readers)
				g.admit(false)
			}
		}).Stop()
	}
	select {
	case <-t.admitted:
	case <-ctx.Done():
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return wire.Standing{}, wire.Unknown
	}
	return wire.Standing{Version: t.version, Inside: t.inside()}, wire.OK
}

// Begin says that a writer who is inside is about to change something.
func (t *Turn) Begin() wire.Standing {
	t.gate.mu.Lock()
	defer t.gate.mu.Unlock()
	t.begun = t.gate.writer == t
	return wire.Standing{Version: t.version, Inside: t.begun}
}

// Leave gives up the place, and says whether it was still inside. A writer that
// has begun leaves the next version if it is complete, and otherwise a torn one.
func (t *Turn) Leave(complete bool) wire.Standing {
	g := t.gate
	g.mu.Lock()
	standing, wrote := wire.Standing{Version: t.version, Inside: t.inside()}, g.writer == t
	delete(g.readers, t)
	delete(g.queued, t)
	g.writers = slices.DeleteFunc(g.writers, func(other *Turn) bool { return other == t })
	updated := wrote && t.begun && complete
	if wrote {
		g.writer, g.torn = nil, !updated && (g.torn || t.begun)
	}
	if updated {
		g.version++
		standing.Version = g.version
		Apply(g.region.Data, &wire.Atomic{Operand: 1})
	}
	g.admit(wrote)
	g.mu.Unlock()
	if updated {
		g.server.announce(g.region.ID, standing.Version)
	}
	return standing
}
