package chain

import (
	"slices"

	"monarch_rdma/internal/wire"
)

const (
	maxOthers = 8  // sources of other layouts
	maxScan   = 16 // groups looked at in one list, which also bounds a member's followers
)

// A group is in three lists, each in the order of the chain.
const (
	inRound = iota
	inLayout
	onHost
	lists
)

// key names a list, or with both a layout and a host, a group.
type key struct {
	list   int
	layout uint64
	host   wire.Site
}

type round struct {
	id      uint64
	members map[*member]struct{} // with those that were taken out
	groups  map[key]*group
	tails   map[key]*group
	serial  uint64 // of the latest group
	speeds
}

func newRound(id uint64, rate float64) *round {
	return &round{
		id:      id,
		members: map[*member]struct{}{},
		groups:  map[key]*group{},
		tails:   map[key]*group{},
		speeds:  speeds{inherited: rate},
	}
}

// group is the serving members of one layout on one host.
type group struct {
	key
	gateway, last *member
	serial        uint64 // rises along the chain
	local         bool   // on the owner's host, and so only in that host's list
	prev, next    [lists]*group

	slowIn, slowOut int // how often a link into it, or out of it, was slow
}

func (g *group) listKey(list int) (k key, listed bool) {
	switch list {
	case inLayout:
		return key{list: list, layout: g.layout}, !g.local
	case onHost:
		return key{list: list, host: g.host}, true
	}
	return key{list: list}, !g.local
}

func (r *round) push(g *group) {
	r.serial++
	g.serial = r.serial
	for list := range lists {
		k, listed := g.listKey(list)
		if !listed {
			continue
		}
		tail := r.tails[k]
		if tail != nil {
			tail.next[list] = g
		}
		g.prev[list], g.next[list] = tail, nil
		r.tails[k] = g
	}
}

func (r *round) unlink(g *group) {
	for list := range lists {
		k, listed := g.listKey(list)
		if !listed {
			continue
		}
		prev, next := g.prev[list], g.next[list]
		if prev != nil {
			prev.next[list] = next
		}
		switch {
		case next != nil:
			next.prev[list] = prev
		case prev != nil:
			r.tails[k] = prev
		default:
			delete(r.tails, k)
		}
	}
}

// place adds m at the end of its group, and a new group at the end of the chain.
func (s *Schedule) place(m *member) {
	m.placed = true
	if m.Serves {
		k := key{layout: m.Layout, host: m.Host}
		g := m.round.groups[k]
		if g == nil {
			g = &group{key: k, gateway: m, local: m.Host == s.OwnerHost}
			m.round.groups[k] = g
			m.round.push(g)
		} else {
			m.prev, g.last.next = g.last, m
		}
		m.group, g.last = g, m
	}
	s.assign(m)
	m.meter.restart(s.now, m.Done)
}

// takeOut closes the chain over m's place.
func (s *Schedule) takeOut(m *member) {
	s.unwatch(m)
	s.follow(m, nil)
	g, prev, next := m.group, m.prev, m.next
	m.placed, m.group, m.prev, m.next = false, nil, nil, nil
	if g == nil {
		return
	}
	if prev != nil {
		prev.next = next
	} else {
		g.gateway = next
	}
	if next != nil {
		next.prev = prev
	} else {
		g.last = prev
	}
	switch {
	case g.gateway == nil:
		m.round.unlink(g)
		delete(m.round.groups, g.key)
	case prev == nil && lags(next, m):
		s.moveToEnd(g) // or the groups behind would wait for the new gateway to catch up
	}
	s.assignFollowers(m)
}

// lags reports whether a is further behind b than the age of a report explains.
func lags(a, b *member) bool { return b.Done-a.Done > b.Total/8 }

func (s *Schedule) moveToEnd(g *group) {
	r := g.gateway.round
	r.unlink(g)
	r.push(g)
	s.assign(g.gateway)
	s.assignFollowers(g.gateway)
}

func (s *Schedule) assignFollowers(m *member) {
	for _, follower := range slices.Clone(m.followers) {
		s.assign(follower)
	}
}

// assign gives m the sources that its place calls for.
func (s *Schedule) assign(m *member) {
	switch {
	case m.finished():
		s.follow(m, nil)
	case m.group == nil:
		s.follow(m, s.readerSources(m))
	case m.prev != nil:
		s.follow(m, []*member{m.prev})
	default:
		s.follow(m, gatewaySources(m.group))
	}
}

func (s *Schedule) follow(m *member, sources []*member) {
	s.edit(m)
	if slices.Equal(m.sources, sources) {
		return
	}
	for _, old := range m.sources {
		old.followers = slices.DeleteFunc(old.followers, func(f *member) bool { return f == m })
	}
	for _, source := range sources {
		source.followers = append(source.followers, m)
	}
	m.sources = sources
	m.meter.restart(s.now, m.Done)
}

// gatewaySources lists the groups on g's host, and then the latest group of each
// layout back to its own. So every block has a chain of its own, through the
// groups that need it.
func gatewaySources(g *group) (sources []*member) {
	own := g.prev[inLayout]
	for _, list := range []int{onHost, inRound} {
		other := g.prev[list]
		for n := 0; other != nil && n < maxScan && len(sources) < maxOthers; n++ {
			if list == inRound && own != nil && other.serial <= own.serial {
				break
			}
			if !slices.ContainsFunc(sources, func(m *member) bool { return m.Layout == other.layout }) {
				sources = append(sources, other.gateway)
			}
			other = other.prev[list]
		}
	}
	if own != nil {
		sources = append(sources, own.gateway)
	}
	return sources
}

// readerSources chooses for a member that cannot serve: the group on its host, or
// else the least busy gateway near the end of the chain.
func (s *Schedule) readerSources(m *member) []*member {
	var best *member
	least := maxScan
	consider := func(source *member) {
		load := len(source.followers)
		current := slices.Contains(m.sources, source)
		if current {
			load--
		}
		if current && load <= least || load < least && !lags(source, m) {
			best, least = source, load
		}
	}
	if g := m.round.groups[key{layout: m.Layout, host: m.Host}]; g != nil {
		consider(g.gateway)
	}
	if best == nil && m.Host != s.OwnerHost {
		g := m.round.tails[key{list: inLayout, layout: m.Layout}]
		for n := 0; g != nil && n < maxScan; n++ {
			consider(g.gateway)
			g = g.prev[inLayout]
		}
	}
	if best == nil {
		return nil
	}
	return []*member{best}
}
