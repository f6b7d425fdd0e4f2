package session

import (
	"sync"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/wire"
)

// Server holds an owner's ranks.
type Server struct {
	regions  *region.Table
	counters *counter.Server
	visitors visitors

	mu    sync.RWMutex
	ranks map[wire.BufferID]*Rank // by the buffer of their versions
}

// NewServer returns a server with no ranks.
func NewServer(regions *region.Table, counters *counter.Server) *Server {
	return &Server{regions: regions, counters: counters, ranks: map[wire.BufferID]*Rank{}}
}

// Add makes a rank with no tensors. versions is a counter, which from now on shows the rank's version.
func (s *Server) Add(versions *region.Region, version int64) *Rank {
	show := func(version int64) { s.counters.Set(versions, version) }
	show(version)
	r := &Rank{Gate: gate.New(version, show), regions: s.regions, versions: versions}
	s.insert(r)
	return r
}

func (s *Server) insert(r *Rank) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ranks[r.versions.ID] = r
}

// Find returns the rank whose versions are that buffer, or nil if it has been dropped.
func (s *Server) Find(versions *wire.Range) *Rank {
	r := s.rank(versions.ID)
	if r == nil || !r.versions.Key.Equal(&versions.Key) || r.Gate.Closed() {
		return nil
	}
	return r
}

func (s *Server) rank(id wire.BufferID) *Rank {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.ranks[id]
}

// Publish implements [region.Exporter].
func (s *Server) Publish(*region.Region) error { return nil }

// Revoke implements [region.Exporter]. A drop of a rank's versions is a drop of all its
// tensors too, including those that the dropper's handle is too old to know.
func (s *Server) Revoke(batch []*region.Revocation) {
	for _, versions := range batch {
		r := s.rank(versions.ID)
		if r == nil {
			continue
		}
		r.Gate.Close()
		freed := r.Snapshots == nil || r.Snapshots.close()
		if !freed {
			versions.Postpone()
		}
		inUse := r.drop()
		for _, buffer := range inUse {
			versions.Postpone()
			for _, pid := range s.regions.Holders(buffer) {
				versions.HeldBy(pid)
			}
		}
		if freed && len(inUse) == 0 {
			s.mu.Lock()
			delete(s.ranks, versions.ID)
			s.mu.Unlock()
		}
	}
}
