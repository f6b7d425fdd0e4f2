package chain

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"monarch_rdma/internal/wire"
)

const total = 1 << 30

func joiner(id, host, layout uint64) Report {
	return Report{Member: id, Round: 1, Layout: layout, Host: wire.Site{Host: host}, Serves: true, Total: total}
}

// line joins members 1 to n, each on a host of its own.
func line(n uint64) *Schedule {
	s := new(Schedule)
	for id := uint64(1); id <= n; id++ {
		s.Report(0, joiner(id, id, 0))
	}
	return s
}

func expect(t *testing.T, s *Schedule, member uint64, want ...uint64) {
	t.Helper()
	sources, _ := s.Sources(member)
	var got []uint64
	for _, source := range sources {
		got = append(got, source.Member)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("member %d copies from %v, want %v", member, got, want)
	}
}

func TestBlockSize(t *testing.T) {
	for bytes, want := range map[int64]int64{-1: 64 << 10, 48 << 20: 64 << 10, 300 << 20: 256 << 10, math.MaxInt64: 1 << 20} {
		if got := BlockSize(bytes); got != want {
			t.Errorf("BlockSize(%d) = %d, want %d", bytes, got, want)
		}
	}
}

func TestChainClosesOverWhoeverLeavesOrIsAccused(t *testing.T) {
	s := line(5)
	expect(t, s, 1)
	expect(t, s, 3, 2)
	if changed := s.Leave(2); !slices.Equal(changed, []uint64{3}) {
		t.Fatalf("changed %v", changed)
	}
	expect(t, s, 3, 1)
	r := joiner(4, 4, 0)
	r.Failed = 3
	s.Report(0, r)
	expect(t, s, 4, 1)
	s.Report(0, joiner(3, 3, 0))
	expect(t, s, 3, 5)
}

func TestBytesEnterAndLeaveEachHostOnce(t *testing.T) {
	s := Schedule{OwnerHost: wire.Site{Host: 9}}
	for i, host := range []uint64{1, 2, 1, 9, 2, 3, 9} {
		s.Report(0, joiner(uint64(i+1), host, 0))
	}
	expect(t, &s, 2, 1)
	expect(t, &s, 3, 1)
	expect(t, &s, 4)
	expect(t, &s, 5, 2)
	expect(t, &s, 6, 2)
	expect(t, &s, 7, 4)
	s.Leave(2)
	expect(t, &s, 5, 1)
	expect(t, &s, 6, 5)
}

func TestLaterLayoutsComeBeforeTheOwn(t *testing.T) {
	var s Schedule
	for i, layout := range []uint64{7, 1, 2, 3, 2, 1} {
		s.Report(0, joiner(uint64(i+1), uint64(i+1), layout))
	}
	expect(t, &s, 2, 1)
	expect(t, &s, 6, 5, 4, 2)
}

func TestNobodyFollowsAMemberThatCannotServe(t *testing.T) {
	s := line(1)
	reader := joiner(2, 2, 0)
	reader.Serves = false
	s.Report(0, reader)
	expect(t, s, 2, 1)
	s.Report(0, joiner(3, 3, 0))
	expect(t, s, 3, 1)
	s.Report(0, reader)
	expect(t, s, 2, 3)
}

func TestOnlyTheSilentMemberOfAStalledChainIsTakenOut(t *testing.T) {
	s := line(4)
	for now := Interval; now < Silence+Interval; now += Interval {
		for _, id := range []uint64{4, 3, 1} {
			r := joiner(id, id, 0)
			if now >= Silence {
				r.Failed = id - 1
			}
			s.Report(now, r)
		}
	}
	expect(t, s, 3, 1)
	expect(t, s, 4, 3)
}

func TestAPauseOfTheOwnerTakesNobodyOut(t *testing.T) {
	s := line(3)
	s.Report(time.Minute, joiner(3, 3, 0))
	expect(t, s, 3, 2)
}

func TestAFullScheduleMovesToTheNextRoundInLinearWork(t *testing.T) {
	s := line(MaxMembers + 1)
	expect(t, s, MaxMembers+1)
	changes := 0
	for id := uint64(1); id <= MaxMembers; id++ {
		r := joiner(id, id, 0)
		r.Round = 2
		changes += len(s.Report(0, r))
	}
	if changes > 2*MaxMembers || len(s.rounds) != 1 {
		t.Fatalf("%d changes, %d rounds", changes, len(s.rounds))
	}
}

func TestAnyReportsKeepTheScheduleSound(t *testing.T) {
	const members = 40
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 0))
		known := map[uint64]bool{}
		s := Schedule{OnForget: func(id uint64) { delete(known, id) }}
		var reports [members]Report
		var told [members][]Source
		var now time.Duration
		for range 1000 {
			now += time.Duration(random.Int64N(int64(12*time.Millisecond))) - time.Millisecond
			id := random.Uint64N(members)
			r := &reports[id]
			if r.Member != id || random.IntN(20) == 0 {
				*r = joiner(id, random.Uint64N(2+seed), random.Uint64N(1+seed%4*4))
				r.Round, r.Serves = random.Uint64N(1+seed%3*20), random.IntN(8) > 0
			}
			r.Done += random.Int64N(total >> (2 + id%8))
			r.Starved, r.Failed = random.IntN(4) == 0, random.Uint64N(4*members)
			if random.IntN(50) == 0 {
				extremes := []int64{math.MinInt64, -1, 0, math.MaxInt64}
				r.Done, r.Total = extremes[random.IntN(4)], extremes[random.IntN(4)]
			}
			var changed []uint64
			if random.IntN(30) == 0 {
				changed, told[id] = s.Leave(id), nil
			} else {
				known[id] = true
				changed = s.Report(now, *r)
			}
			if len(known) != len(s.members) || len(s.rounds) > maxRounds {
				t.Fatalf("seed %d: %d members, %d not forgotten, %d rounds", seed, len(s.members), len(known), len(s.rounds))
			}
			for id := range uint64(members) {
				sources, _ := s.Sources(id)
				if known[id] && slices.Equal(sources, told[id]) == slices.Contains(changed, id) {
					t.Fatalf("seed %d: member %d went from %v to %v, and changed is %v", seed, id, told[id], sources, changed)
				}
				told[id] = sources
			}
			checkOrder(t, &s)
		}
	}
}

// checkOrder checks that every source serves, in the same round, at an earlier place.
func checkOrder(t *testing.T, s *Schedule) {
	t.Helper()
	for _, m := range s.members {
		for i, source := range m.sources {
			sound := source.group != nil && source.round == m.round && s.members[source.Member] == source
			earlier := sound && (m.group == nil || source == m.prev || source.group.serial < m.group.serial)
			if !earlier || (source.Layout == m.Layout && i != len(m.sources)-1) || i > maxOthers {
				t.Fatalf("%+v copies from %+v", m.Report, source.Report)
			}
		}
	}
}
