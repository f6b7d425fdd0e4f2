package chain

import (
	"cmp"
	"slices"
	"time"
)

const (
	slowFactor   = 3 // a link is slow at under a third of the reference rate
	sampleBlocks = 4 // a sample is long enough for this many blocks at the reference rate
	moveGap      = Interval / 3
	maxHeadMoves = 3
)

// meter measures a member's rate since its sources last changed.
type meter struct {
	since   time.Duration
	done    int64
	rates   [2]float64 // the latest two samples, in bytes a second
	samples int
}

func (t *meter) restart(now time.Duration, done int64) { *t = meter{since: now, done: done} }

// sample ends the current sample, if it is long enough to judge by.
func (t *meter) sample(now time.Duration, r Report, reference float64) bool {
	span := now - t.since
	if span < Interval*2/3 || reference > 0 && reference*span.Seconds() < float64(sampleBlocks*BlockSize(r.Total)) {
		return false
	}
	t.rates = [2]float64{float64(r.Done-t.done) / span.Seconds(), t.rates[0]}
	t.since, t.done = now, r.Done
	t.samples++
	return true
}

// speeds is what a round knows of its links.
type speeds struct {
	best      float64 // the best rate between hosts that lasted two samples
	inherited float64 // the same, from an earlier round
	nextMove  time.Duration
	slowHeads int // how often a link from the owner was slow
	probed    bool
}

func (p *speeds) reference() float64 { return max(p.best, p.inherited) }

// judge measures the link into a gateway, and goes round it if it is slow. Only the
// owner can tell: to a member, every source behind a slow link looks slow.
func (s *Schedule) judge(m *member) {
	r, g := m.round, m.group
	if g == nil || g.local || g.gateway != m || !m.meter.sample(s.now, m.Report, r.reference()) {
		return
	}
	if s.probe(g) {
		return
	}
	rates, source := m.meter.rates, g.prev[inLayout]
	if !slices.ContainsFunc(m.sources, func(source *member) bool { return source.Host == m.Host }) {
		r.best = max(r.best, min(rates[0], rates[1]))
		s.rate = cmp.Or(r.best, s.rate)
	}
	// It takes two slow samples to suspect a link, and one to confirm a suspicion.
	suspect := g.slowIn > 0 || source != nil && source.slowOut > 0
	slow := max(rates[0], rates[1])*slowFactor < r.reference() && (m.meter.samples >= 2 || suspect)
	// With one source of its own layout, that source's lead says more: Starved is as
	// old as the latest reply, which on a slow link is long ago.
	starved := m.Starved && (source == nil || len(m.sources) > 1)
	if !slow || starved || s.now < r.nextMove {
		return
	}
	switch {
	case source == nil:
		s.slowHead(g)
	case float64(source.gateway.Done-m.Done) > r.reference()*Interval.Seconds()/2 || source.gateway.finished():
		// Without such a lead the source is itself held up, and the cause is further on.
		s.slowLink(source, g)
	}
}

// probe replaces the head once, early in the first round. A head that is slow from
// the start sets everybody's rate, so nothing else would show it. It waits until g,
// the second, has caught up: the owner sends again whatever the head is ahead by.
func (s *Schedule) probe(g *group) bool {
	m, head := g.gateway, g.prev[inLayout]
	r := m.round
	if r.probed || r.inherited > 0 || head == nil || len(head.gateway.sources) > 0 {
		return false
	}
	if !m.Starved || m.Done > m.Total/4 || head.gateway.Done-m.Done > m.Total/64 {
		return false
	}
	r.probed = true
	s.move(head)
	return true
}

// slowHead replaces a slow head. If the next is slow too, it is the owner that has
// become slower, and the reference is measured again.
func (s *Schedule) slowHead(g *group) {
	r := g.gateway.round
	if !holdsUp(g) {
		return
	}
	r.slowHeads++
	if r.slowHeads%2 == 0 || r.slowHeads > 2*maxHeadMoves {
		r.best, r.inherited = 0, 0
		return
	}
	g.slowIn++
	s.move(g)
}

// slowLink goes round a slow link, either end of which may be the cause.
func (s *Schedule) slowLink(from, to *group) {
	to.slowIn++
	if to.slowIn == 1 {
		from.slowOut++
	}
	switch {
	case to.slowIn <= 2 && (from.gateway.finished() || from.slowOut >= 2):
		s.move(from)
	case holdsUp(to):
		s.move(to)
	case to.slowIn == 1: // at the end already, so only this gives it another source
		s.move(from)
	}
}

func (s *Schedule) move(g *group) {
	g.gateway.round.nextMove = s.now + moveGap
	s.moveToEnd(g)
}

// holdsUp reports whether an unfinished group that is not known to be slow is close behind g.
func holdsUp(g *group) bool {
	for n := 0; n < maxScan && g.next[inLayout] != nil; n++ {
		g = g.next[inLayout]
		if g.slowIn < 2 && !g.gateway.finished() {
			return true
		}
	}
	return false
}
