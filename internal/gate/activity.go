package gate

import "monarch_rdma/internal/wire"

// Activity says who is at the gate.
func (g *Gate) Activity() wire.Activity {
	g.mu.Lock()
	defer g.mu.Unlock()
	return wire.Activity{
		Newest: g.committed.Version, Updating: g.writer != nil, Failed: g.torn(),
		Readers: int64(len(g.readers)), WaitingReaders: int64(len(g.queued)), WaitingUpdates: int64(g.writers.Len()),
	}
}

// AddActivity adds the shelf's readers to the account of its gate, which sees only the updates.
func (s *Shelf) AddActivity(a *wire.Activity) {
	a.Snapshots, a.WaitingReaders = int64(len(s.copies)), int64(len(s.queued))
	for i := range s.copies {
		a.Readers += int64(len(s.copies[i].readers))
	}
}
