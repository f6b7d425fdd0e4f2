package gate

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
)

func stampAt(version int64) wire.Stamp {
	return wire.Stamp{Version: version, Mark: wire.Mark{Step: version}}
}

// fill serves the pending version, and returns its copy, or -1 if none is free.
func fill(s *Shelf) int {
	index, _, ok := s.Claim()
	if !ok {
		return -1
	}
	s.Publish()
	return index
}

func commit(s *Shelf, version int64) int {
	s.Begin(stampAt(version))
	s.Commit()
	return fill(s)
}

func newShelf(n int) *Shelf {
	s := NewShelf(n, stampAt(0))
	fill(s)
	return s
}

// versionIn returns the version that a reader is inside, or -1.
func versionIn(p *Pin) int64 {
	if state := p.State(); state.Inside {
		return state.Committed.Version
	}
	return -1
}

func TestCopyThatNobodyHasReadIsOverwrittenFirstAndThenTheOldest(t *testing.T) {
	s := newShelf(3)
	assert.Equal(t, []int{0, 0}, []int{commit(s, 1), commit(s, 2)})
	var filled []int
	for version := range int64(5) {
		s.Read(wire.Stamp{}).Leave()
		filled = append(filled, commit(s, 3+version))
	}
	assert.Equal(t, []int{1, 2, 0, 1, 2}, filled)
	assert.Equal(t, []int{1, 0}, s.Older(2))
}

func TestReadersAreHeldUntilThePendingVersionIsServedOrOverdue(t *testing.T) {
	for _, n := range []int{1, 2} {
		s := newShelf(n)
		slow := []*Pin{s.Read(wire.Stamp{})}
		if commit(s, 1) >= 0 {
			slow = append(slow, s.Read(wire.Stamp{}))
		}
		require.Equal(t, -1, commit(s, 2))
		held := s.Read(wire.Stamp{})
		assert.Equal(t, wire.GateState{Committed: stampAt(int64(n - 1)), Next: stampAt(2)}, held.State())
		s.Overdue()
		assert.Equal(t, []int64{-1, 1}[n-1], versionIn(held))
		slow[0].Leave()
		assert.Equal(t, 0, fill(s))
		assert.Equal(t, []int64{2, 1}[n-1], versionIn(held))
		assert.EqualValues(t, 2, versionIn(s.Read(wire.Stamp{})))
	}
}

func TestFailedUpdateLeavesTheLastCopyServed(t *testing.T) {
	s := newShelf(1)
	slow := s.Read(wire.Stamp{})
	commit(s, 1)
	held := s.Read(wire.Stamp{})
	s.Begin(stampAt(2))
	slow.Leave()
	require.Equal(t, -1, fill(s), "the live tensors are changing")
	s.Fail()
	assert.Zero(t, versionIn(held))
	held.Leave()
	assert.Equal(t, -1, fill(s))
}

func TestSilentReaderIsPutOutOnlyWhenItsCopyIsWanted(t *testing.T) {
	s := newShelf(2)
	frozen := s.Read(wire.Stamp{})
	frozen.SetSilent(true)
	assert.Equal(t, []int{1, 1}, []int{commit(s, 1), commit(s, 2)})
	assert.Zero(t, versionIn(frozen))
	s.Read(wire.Stamp{}).Leave()
	assert.Equal(t, 0, commit(s, 3), "the last version that was read is kept")
	assert.EqualValues(t, -1, versionIn(frozen))
}

func TestNoReaderEverSeesACopyChangeOrGoesBackwards(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		n := 1 + random.IntN(3)
		s, contents := newShelf(n), make([]int64, n)
		var pins []*Pin
		seen, loud := map[*Pin]bool{}, map[*Pin]bool{}
		var live, highest int64
		updating, filling := false, -1
		for range 300 {
			switch action := random.IntN(9); {
			case action == 0:
				p := s.Read(wire.Stamp{Version: random.Int64N(live + 2)})
				pins, loud[p] = append(pins, p), true
			case action == 1 && len(pins) > 0:
				pins[0].Leave()
				pins = pins[1:]
			case action == 2 && len(pins) > 0:
				p := pins[random.IntN(len(pins))]
				p.SetSilent(true)
				loud[p] = false
			case action == 3:
				s.Overdue()
			case filling >= 0 && action == 4:
				s.Abort()
				filling = -1
			case filling >= 0:
				s.Publish()
				contents[filling], filling = live, -1
			case updating && action == 4:
				s.Fail()
				updating = false
			case updating && action < 7:
				s.Commit()
				updating = false
			case !updating && action < 7:
				live, updating = live+1, true
				s.Begin(stampAt(live))
			default:
				if index, stamp, ok := s.Claim(); ok {
					require.False(t, updating)
					require.Equal(t, stampAt(live), stamp)
					contents[index], filling = -1, index
				}
			}
			floor := highest
			for _, p := range pins {
				index, inside := p.Copy()
				if !inside {
					require.False(t, seen[p] && loud[p], "seed %d: a live reader was put out", seed)
					continue
				}
				require.Equal(t, contents[index], versionIn(p), "seed %d", seed)
				require.True(t, seen[p] || versionIn(p) >= max(floor, p.least.Version), "seed %d", seed)
				seen[p], highest = true, max(highest, versionIn(p))
			}
		}
	}
}

// A simulatedReader follows an Aim as package session does, with messages that take time.
type simulatedReader struct {
	random   *rand.Rand
	distance int   // the longest that a request takes, in ticks
	delays   []int // of its last requests
	aim      Aim
	pins     []*Pin
	states   []wire.GateState
	asked    int // the tick of its last requests
	wait     int
	busyTill int // while it reads
	reads    int
}

const simulatedRound = 400

func (r *simulatedReader) ask(now, wait int) {
	r.asked, r.wait = now, wait
	for i := range r.delays {
		r.delays[i] = 1 + r.random.IntN(r.distance)
	}
}

func (r *simulatedReader) tick(now int, shelves []*Shelf, readTime int) {
	if now < r.busyTill {
		return
	}
	if now == r.busyTill {
		for i, p := range r.pins {
			if p != nil {
				p.Leave()
			}
			r.pins[i] = nil
		}
		r.aim = Aim{}
		r.ask(now, 0)
	}
	for i, p := range r.pins {
		kept := p != nil && (versionIn(p) >= r.aim.Target.Version || versionIn(p) < 0 && p.least == r.aim.Target)
		if now == r.asked+r.delays[i] && !kept {
			if p != nil {
				p.Leave()
			}
			r.pins[i] = shelves[i].Read(r.aim.Target)
		}
	}
	answered := r.asked + 2*slices.Max(r.delays)
	if now < answered {
		return
	}
	for i, p := range r.pins {
		if r.wait > 0 && versionIn(p) >= 0 && !r.states[i].Inside {
			r.ask(now, 0)
			return
		}
	}
	if now < answered+r.wait {
		return
	}
	for i, p := range r.pins {
		r.states[i] = p.State()
	}
	newest, agreed := Target(r.states, true)
	if agreed {
		r.reads, r.busyTill = r.reads+1, now+readTime
		return
	}
	old := r.aim.Target
	r.aim.Adjust(newest, slices.ContainsFunc(r.states, func(s wire.GateState) bool { return s.Inside }), r.wait > 0)
	if r.aim.Target != old {
		r.ask(now, 0)
	} else {
		r.ask(now, simulatedRound)
	}
}

func TestEveryReaderMeetsRanksThatStepQuickerThanItCanAsk(t *testing.T) {
	const ranks, ticks = 3, 10_000
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 1))
		shelves, versions := make([]*Shelf, ranks), make([]int64, ranks)
		for i := range shelves {
			shelves[i], versions[i] = newShelf(1+int(seed%2)), random.Int64N(1+int64(seed%3)*20)
		}
		readers, readTime := make([]*simulatedReader, 8), 1+random.IntN(100)
		for i := range readers {
			readers[i] = &simulatedReader{
				random: random, distance: 1 + random.IntN(10), busyTill: i,
				delays: make([]int, ranks), pins: make([]*Pin, ranks), states: make([]wire.GateState, ranks),
			}
		}
		for now := range ticks {
			for i, s := range shelves {
				versions[i]++
				commit(s, versions[i])
			}
			for _, r := range readers {
				r.tick(now, shelves, readTime)
			}
		}
		total := 0
		for i, r := range readers {
			if total += r.reads; seed%2 == 1 { // readers of an only copy can spoil each other's turns for long
				assert.GreaterOrEqual(t, r.reads, 3, "seed %d, reader %d", seed, i)
			}
		}
		assert.GreaterOrEqual(t, total, len(readers), "seed %d", seed)
	}
}

func TestAimComesBackWhenTheRanksStopShortOfIt(t *testing.T) {
	var a Aim
	for version := range int64(7) {
		a.Adjust(wire.Stamp{Version: 100 * (version + 1)}, true, false)
	}
	require.Greater(t, a.Target.Version, int64(701))
	moving := wire.Stamp{Version: 701}
	a.Adjust(moving, false, true)
	require.NotEqual(t, moving, a.Target)
	a.Adjust(moving, false, true)
	require.Equal(t, moving, a.Target)
}
