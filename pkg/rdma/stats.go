package rdma

import "monarch_rdma/internal/transfer"

// Stats is what a manager has now, and has done as a holder. The maps are by
// transport. Errors also has "none", for failures before a route was chosen.
type Stats struct {
	Buffers    int              `json:"buffers"`
	Operations map[string]int64 `json:"operations"` // that succeeded
	Bytes      map[string]int64 `json:"bytes"`
	Errors     map[string]int64 `json:"errors"`
	Replicas   ReplicaStats     `json:"replicas"`
}

// ReplicaStats is where the payload of a manager's replicas has come from, in bytes.
type ReplicaStats struct {
	FromOwners   int64 `json:"from_owners"`
	FromReplicas int64 `json:"from_replicas"`
	// SavedByDeltas is how many more would have moved if every block had come whole.
	SavedByDeltas int64 `json:"saved_by_deltas"`
}

// Stats returns the manager's statistics.
func (m *Manager) Stats() Stats {
	stats := Stats{Operations: map[string]int64{}, Bytes: map[string]int64{}, Errors: map[string]int64{}}
	stats.Replicas = ReplicaStats{m.replicas.FromOwners.Load(), m.replicas.FromReplicas.Load(), m.replicas.Saved.Load()}
	if s := m.server.Load(); s != nil {
		stats.Buffers = max(s.regions.Count()-s.stages.Open(), 0)
	}
	for _, route := range transfer.Counted {
		name, counts := route.String(), &m.transfers.Stats[route]
		stats.Errors[name] = counts.Errors.Load()
		if route != 0 {
			stats.Operations[name], stats.Bytes[name] = counts.Operations.Load(), counts.Bytes.Load()
		}
	}
	return stats
}
