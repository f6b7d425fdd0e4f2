package rdma

import "monarch_rdma/internal/transfer"

// Stats is what a manager has now, and has done as a holder. The maps are by
// transport. Errors also has "none", for failures before a route was chosen.
type Stats struct {
	Buffers    int              `json:"buffers"`
	Operations map[string]int64 `json:"operations"` // that succeeded
	Bytes      map[string]int64 `json:"bytes"`
	Errors     map[string]int64 `json:"errors"`
}

// Stats returns the manager's statistics.
func (m *Manager) Stats() Stats {
	stats := Stats{Operations: map[string]int64{}, Bytes: map[string]int64{}, Errors: map[string]int64{}}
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
