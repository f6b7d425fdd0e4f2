// Package chain says which replica copies from which. It has no sockets, clock
// or locks, so that the owner and the simulator run the same code.
//
// The members that fill one version form a round. Those of one layout on one
// host form a group, whose first member, the gateway, alone exchanges bytes with
// other hosts. A member copies only from earlier members of its group and from
// earlier groups, so sources never form a cycle.
package chain

import (
	"container/list"
	"math/bits"
	"slices"
	"time"

	"monarch_rdma/internal/wire"
)

const (
	// Interval is how often an unfinished member reports.
	Interval = 150 * time.Millisecond
	// Silence is how long a member may say nothing before others go round it.
	Silence = 700 * time.Millisecond
	// MaxMembers is how many members a Schedule keeps. Any more get no sources.
	MaxMembers = 1 << 14

	maxRounds = 16
)

// BlockSize is the unit of sharing for a model: a power of two, about 1/1024 of
// the model, from 64 KiB to 1 MiB.
func BlockSize(modelBytes int64) int64 {
	size := min(max(modelBytes/1024, 64<<10), 1<<20)
	return 1 << (bits.Len64(uint64(size)) - 1)
}

// Report is what a member tells the owner. Any values are safe.
type Report struct {
	Member, Round, Layout uint64
	Host                  wire.Site
	Serves                bool   // false if it cannot listen
	Done, Total           int64  // bytes; it has finished when they are equal
	Starved               bool   // the latest reply of its source says that it had to wait
	Failed                uint64 // a source that failed it, or 0
}

// Source is a member to copy from.
type Source struct{ Member, Layout uint64 }

// Schedule is one model's rounds. The zero value is ready. It is not safe for
// concurrent use.
type Schedule struct {
	// OnForget, if set, is called when all record of a member is dropped, and for
	// a report that leaves none. It must not call the Schedule.
	OnForget func(member uint64)
	// OwnerHost is where the owner runs. Members there exchange nothing with other
	// hosts, which would cost the owner's link a second copy.
	OwnerHost wire.Site

	members map[uint64]*member
	rounds  []*round  // oldest first
	watched list.List // unfinished members that have a place, longest silent first
	rate    float64   // the best rate of the latest round that measured one

	now    time.Duration // of the latest report
	awake  time.Duration // like now, but without the owner's own pauses
	edited []*member     // those whose sources this call may have changed
}

type member struct {
	Report // its latest
	round  *round

	placed     bool   // false once it has been taken out
	group      *group // nil unless it is placed and serves
	prev, next *member

	sources   []*member
	followers []*member
	told      []Source // what Sources returns
	edited    bool

	watch    *list.Element // its entry in Schedule.watched
	heard    time.Duration // Schedule.awake at its latest report
	advanced time.Duration // when Done last rose, or it last accused a source
	meter    meter
}

func (m *member) finished() bool { return m.Done == m.Total }

// Report takes a member's report, and returns the members whose Sources have changed.
func (s *Schedule) Report(now time.Duration, r Report) (changed []uint64) {
	s.tick(now)
	r.Total = max(r.Total, 0)
	r.Done = min(max(r.Done, 0), r.Total)
	m := s.update(r)
	s.expire()
	if m != nil && !m.finished() {
		s.accuse(m)
		s.judge(m)
	}
	return s.changes()
}

// Leave forgets a member, and returns the others whose Sources have changed.
func (s *Schedule) Leave(member uint64) (changed []uint64) {
	if m := s.members[member]; m != nil {
		s.forget(m)
	}
	return s.changes()
}

// Sources says where a member gets its blocks, and how many members its round
// has. Each block comes from the first source that has it, and otherwise from the
// owner. Only the last source can have the member's own layout, and at most 8
// have another. The caller must not change the slice; the Schedule never does.
func (s *Schedule) Sources(member uint64) (sources []Source, members int) {
	m := s.members[member]
	if m == nil {
		return nil, 0
	}
	return m.told, len(m.round.members)
}

// tick advances the clocks. A long gap between any two reports is more likely the
// owner's pause than everybody's silence.
func (s *Schedule) tick(now time.Duration) {
	if now > s.now {
		s.awake += min(now-s.now, 2*Interval)
		s.now = now
	}
}

// update records a report and gives its member a place. It returns nil if there is no room.
func (s *Schedule) update(r Report) *member {
	m := s.members[r.Member]
	switch {
	case m == nil && len(s.members) >= MaxMembers:
		s.notifyForget(r.Member)
		return nil
	case m == nil:
		if s.members == nil {
			s.members = map[uint64]*member{}
		}
		m = &member{}
		s.members[r.Member] = m
	case r.Round != m.Round:
		s.takeOut(m)
		s.leaveRound(m)
	case r.Layout != m.Layout || r.Host != m.Host || r.Serves != m.Serves || r.Total != m.Total || r.Done < m.Done:
		s.takeOut(m)
	}
	if r.Done > m.Done || !m.placed {
		m.advanced = s.now
	}
	m.Report, m.heard = r, s.awake
	if m.round == nil {
		m.round = s.findRound(r.Round)
		m.round.members[m] = struct{}{}
	}
	if !m.placed {
		s.place(m)
	} else if m.finished() || !m.Serves {
		s.assign(m)
	}
	switch {
	case m.finished():
		s.unwatch(m)
	case m.watch == nil:
		m.watch = s.watched.PushBack(m)
	default:
		s.watched.MoveToBack(m.watch)
	}
	return m
}

func (s *Schedule) findRound(id uint64) *round {
	for _, r := range s.rounds {
		if r.id == id {
			return r
		}
	}
	if len(s.rounds) == maxRounds {
		s.forgetRound(s.rounds[0])
	}
	r := newRound(id, s.rate)
	s.rounds = append(s.rounds, r)
	return r
}

// forgetRound leaves the round's members to read from the owner until they report again.
func (s *Schedule) forgetRound(r *round) {
	for m := range r.members {
		s.edit(m)
		s.unwatch(m)
		s.leaveRound(m)
		m.sources, m.placed = nil, true
		delete(s.members, m.Member)
		s.notifyForget(m.Member)
	}
}

func (s *Schedule) leaveRound(m *member) {
	r := m.round
	m.round = nil
	delete(r.members, m)
	if len(r.members) == 0 {
		s.rounds = slices.DeleteFunc(s.rounds, func(other *round) bool { return other == r })
	}
}

func (s *Schedule) forget(m *member) {
	s.takeOut(m)
	s.leaveRound(m)
	delete(s.members, m.Member)
	s.notifyForget(m.Member)
}

func (s *Schedule) notifyForget(member uint64) {
	if s.OnForget != nil {
		s.OnForget(member)
	}
}

func (s *Schedule) unwatch(m *member) {
	if m.watch != nil {
		s.watched.Remove(m.watch)
		m.watch = nil
	}
}

// expire takes out the unfinished members that have been silent.
func (s *Schedule) expire() {
	for s.watched.Len() > 0 {
		m := s.watched.Front().Value.(*member)
		if s.awake-m.heard < Silence {
			return
		}
		s.takeOut(m)
	}
}

// accuse takes out the source that m says has failed, unless it only had nothing
// to send: a stall silences the whole chain behind it.
func (s *Schedule) accuse(m *member) {
	i := slices.IndexFunc(m.sources, func(source *member) bool { return source.Member == m.Failed })
	if m.Failed == 0 || i < 0 {
		return
	}
	source := m.sources[i]
	waited := s.now-m.advanced >= Silence/2
	m.advanced = s.now // so that a second accusation soon after is believed
	alive := s.awake-source.heard < 2*Interval
	behind := source.Done <= m.Done || source.Layout != m.Layout && source.Starved
	switch {
	case source.finished():
		s.forget(source)
	case !waited || !alive || !behind:
		s.takeOut(source)
	}
}

func (s *Schedule) edit(m *member) {
	if !m.edited {
		m.edited = true
		s.edited = append(s.edited, m)
	}
}

// changes ends a call. A member that was taken out keeps the sources that it was
// told, so that it does not turn to the owner before its next report.
func (s *Schedule) changes() (changed []uint64) {
	for _, m := range s.edited {
		m.edited = false
		same := slices.EqualFunc(m.sources, m.told, func(source *member, told Source) bool {
			return told == Source{source.Member, source.Layout}
		})
		if same || !m.placed {
			continue
		}
		m.told = nil
		for _, source := range m.sources {
			m.told = append(m.told, Source{source.Member, source.Layout})
		}
		changed = append(changed, m.Member)
	}
	clear(s.edited)
	s.edited = s.edited[:0]
	return changed
}
