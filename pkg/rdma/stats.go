package rdma

import (
	"sync/atomic"

	"monarch_rdma/internal/wire"
)

// Stats is what a manager has now, and has done as a holder. The maps are by
// transport. Errors also has "none", for failures before a route was chosen.
type Stats struct {
	Buffers    int              `json:"buffers"`
	Operations map[string]int64 `json:"operations"` // that succeeded
	Bytes      map[string]int64 `json:"bytes"`
	Errors     map[string]int64 `json:"errors"`
}

// counted is the routes that statistics tell apart.
var counted = [...]wire.Routes{0, wire.Memory, wire.Verbs, wire.TCP}

type counters [wire.TCP + 1]struct{ operations, bytes, errors atomic.Int64 }

// Stats returns the manager's statistics.
func (m *Manager) Stats() Stats {
	stats := Stats{Operations: map[string]int64{}, Bytes: map[string]int64{}, Errors: map[string]int64{}}
	if s := m.server.Load(); s != nil {
		stats.Buffers = max(s.regions.Count()-s.stages.Open(), 0)
	}
	for _, route := range counted {
		c := &m.counters[route]
		if stats.Errors[route.String()] = c.errors.Load(); route != 0 {
			stats.Operations[route.String()], stats.Bytes[route.String()] = c.operations.Load(), c.bytes.Load()
		}
	}
	return stats
}

func (t *Transfer) count(route wire.Routes, operations int, bytes uint64) {
	if route&sameHost != 0 {
		route = wire.Memory
	}
	t.manager.counters.add(route, operations, bytes)
	t.routes.Or(uint32(route))
}

func (c *counters) add(route wire.Routes, operations int, bytes uint64) {
	c[route].operations.Add(int64(operations))
	c[route].bytes.Add(int64(bytes))
}

func (m *Manager) countFailures(failures []Failure) {
	for _, f := range failures {
		for _, route := range counted {
			if f.Transport == route.String() || f.Transport == "" && route == 0 {
				m.counters[route].errors.Add(1)
			}
		}
	}
}

// Transports names the routes that the transfer has used so far.
func (t *Transfer) Transports() (names []string) {
	for _, route := range counted {
		if t.routes.Load()&uint32(route) != 0 {
			names = append(names, route.String())
		}
	}
	return names
}
