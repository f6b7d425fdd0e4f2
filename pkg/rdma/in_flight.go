package rdma

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"monarch_rdma/internal/region"
	"monarch_rdma/internal/wire"
)

// Activity is one of a manager's transfers, or a holder's stay inside its buffers or models.
type Activity struct {
	// Incoming is set for a holder's stay.
	Incoming bool
	// Operation is such as "read", "wait" or "model write".
	Operation string
	// Peer is a transfer's owners, between commas; or a holder's pid or address.
	Peer string
	// Route is "memory", "ibverbs" or "tcp"; or several, joined by "+"; or "none".
	Route string
	// Bytes is how many a transfer moves, and Done how many of those have arrived. For a holder,
	// Bytes is what it is copying now, or the size of the model's rank, and Done is zero.
	Bytes, Done int64
	Age         time.Duration
}

// InFlight lists what is under way, oldest first. It waits for no peer.
//
// An owner takes no part in a copy over ibverbs or between GPUs, so it does not see those. Of a
// small direct copy it sees only the holder: that is a "copy" of no bytes and no age.
func (m *Manager) InFlight() []Activity {
	var all []Activity
	for _, t := range m.transfers.Running() {
		a := Activity{Operation: t.Operation, Peer: strings.Join(t.Owners(), ", "), Route: routeName(t.Taken()), Age: t.Age}
		a.Done, a.Bytes = t.Bytes()
		all = append(all, a)
	}
	if s := m.server.Load(); s != nil {
		all = append(all, s.visitors()...)
	}
	slices.SortFunc(all, func(a, b Activity) int { return cmp.Compare(b.Age, a.Age) })
	return all
}

func routeName(routes wire.Routes) string { return cmp.Or(strings.Join(routes.Names(), "+"), "none") }

// visitors joins the copies that one holder makes side by side.
func (s *server) visitors() (all []Activity) {
	type copies struct {
		holder    wire.HolderID
		operation string
		route     wire.Routes
	}
	visits, callers, places := s.regions.Visits(), s.listener.Callers(), map[copies]int{}
	slices.SortFunc(visits, func(a, b region.Visit) int { return cmp.Compare(b.Age, a.Age) })
	for _, v := range visits {
		key := copies{v.Holder, v.Operation, v.Route}
		if at, ok := places[key]; ok && v.Route != 0 {
			all[at].Bytes += v.Bytes
			continue
		}
		places[key] = len(all)
		route := cmp.Or(v.Route, fastestRoute(callers[v.Holder]))
		all = append(all, Activity{Incoming: true, Operation: v.Operation, Peer: v.Peer, Route: route.String(), Bytes: v.Bytes, Age: v.Age})
	}
	return all
}

// fastestRoute returns the best of those that a holder is connected by, or zero.
func fastestRoute(open []wire.Service) wire.Routes {
	has := func(services ...wire.Service) bool {
		return slices.ContainsFunc(services, func(s wire.Service) bool { return slices.Contains(open, s) })
	}
	switch {
	case has(wire.IPCService, wire.MappedService, wire.MemoryService, wire.RelayService):
		return wire.Memory
	case has(wire.VerbsService):
		return wire.Verbs
	case has(wire.TCPService):
		return wire.TCP
	}
	return 0
}
