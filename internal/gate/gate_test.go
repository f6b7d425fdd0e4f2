package gate

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
)

func newGate() *Gate { return New(0, func(int64) {}) }

func inside(p *Place) bool { return p.State().Inside }

func settled(p *Place) bool {
	select {
	case <-p.Settled():
		return true
	default:
		return false
	}
}

// update runs a whole update at a gate that has no reader inside.
func update(g *Gate, u Update, succeeds bool) {
	p := g.Write(u)
	if p.Start() && succeeds {
		p.Commit(0)
	}
	p.Leave()
}

func TestReadersAndWritersTakeTurns(t *testing.T) {
	g := newGate()
	early, first := g.Read(wire.Stamp{}), g.Write(Update{})
	late, second := g.Read(wire.Stamp{}), g.Write(Update{})
	who := func() []bool { return []bool{inside(early), inside(first), inside(late), inside(second)} }
	assert.Equal(t, []bool{true, false, false, false}, who())
	early.Leave()
	assert.Equal(t, []bool{false, true, false, false}, who())
	first.Start()
	first.Commit(0)
	assert.Equal(t, []bool{false, false, true, false}, who())
	second.EvictReaders()
	assert.Equal(t, []bool{false, false, false, true}, who())
	assert.False(t, late.Leave().Inside, "a reader that was put out has to find out")
}

func TestWriterThatGivesUpBeforeItStartsChangesNothing(t *testing.T) {
	g := newGate()
	reader, writer, blocked := g.Read(wire.Stamp{}), g.Write(Update{}), g.Read(wire.Stamp{})
	writer.Leave()
	assert.True(t, inside(blocked))
	reader.Leave()
	blocked.Leave()
	g.Write(Update{}).Commit(0)
	assert.Equal(t, wire.GateState{}, g.State())
}

func TestVersionThatDoesNotRiseCannotStart(t *testing.T) {
	g := New(7, func(int64) {})
	for version, starts := range map[int64]bool{6: false, 7: false} {
		p := g.Write(Update{Numbered: true, Version: version})
		assert.Equal(t, starts, p.Start())
		assert.EqualValues(t, 7, p.Commit(0).Committed.Version)
	}
	update(g, Update{Numbered: true, Version: 100}, true)
	assert.EqualValues(t, 100, g.State().Committed.Version)
}

func TestCloseTurnsAwayThoseWhoWaitAndThoseWhoComeLater(t *testing.T) {
	g := newGate()
	writer := g.Write(Update{})
	away := []*Place{g.Read(wire.Stamp{}), g.Write(Update{})}
	g.Close()
	writer.Leave()
	for _, p := range append(away, g.Read(wire.Stamp{}), g.Write(Update{})) {
		assert.True(t, settled(p))
		assert.False(t, inside(p))
	}
}

// schedule does random things at one gate, and keeps its own account of them.
type schedule struct {
	*testing.T
	gate             *Gate
	readers, writers []*Place // in the order that they came
	started, torn    bool
	version          int64 // as the first release counts: one more for each update that succeeds
	heard            []int64
}

func (s *schedule) act(random *rand.Rand) {
	switch roll := random.IntN(9); {
	case roll < 2:
		s.readers = append(s.readers, s.gate.Read(wire.Stamp{}))
	case roll == 2:
		s.writers = append(s.writers, s.gate.Write(Update{Remote: random.IntN(2) == 0}))
	case roll < 5 && len(s.readers) > 0:
		i := random.IntN(len(s.readers))
		was := inside(s.readers[i])
		require.Equal(s, was, s.readers[i].Leave().Inside)
		s.readers = slices.Delete(s.readers, i, i+1)
	case len(s.writers) == 0:
	case roll == 5:
		s.writers[random.IntN(len(s.writers))].EvictReaders()
		s.readers = slices.DeleteFunc(s.readers, func(p *Place) bool { return settled(p) && !inside(p) })
	case roll == 6:
		s.end(random.IntN(len(s.writers)), false)
	case s.started:
		s.end(0, true)
	default:
		s.started = s.writers[0].Start()
		require.Equal(s, inside(s.writers[0]), s.started)
	}
}

func (s *schedule) end(i int, commit bool) {
	p := s.writers[i]
	hadTurn := inside(p)
	s.writers = slices.Delete(s.writers, i, i+1)
	if commit {
		s.version++
		require.Equal(s, s.version, p.Commit(0).Committed.Version)
	} else {
		p.Leave()
	}
	if i == 0 && s.started {
		s.started, s.torn = false, !commit
	}
	if hadTurn && !s.torn {
		require.Equal(s, len(s.readers), count(s.readers), "a reader has to wait for a second update")
	}
}

func count(places []*Place) (inGate int) {
	for _, p := range places {
		if inside(p) {
			inGate++
		}
	}
	return inGate
}

func (s *schedule) check() {
	reading, writing := count(s.readers), count(s.writers)
	switch {
	case writing > 1 || writing == 1 && reading > 0:
		s.Fatalf("%d readers are inside with %d writers", reading, writing)
	case s.torn && reading > 0:
		s.Fatal("a reader is inside after a failed update")
	case len(s.writers) > 0 && reading == 0 && !inside(s.writers[0]):
		s.Fatal("the first writer waits for nobody")
	case len(s.writers) == 0 && !s.torn && reading < len(s.readers):
		s.Fatal("a reader waits for nobody")
	}
}

func TestAnyScheduleKeepsReadersFromWritersAndStarvesNobody(t *testing.T) {
	for seed := range uint64(300) {
		random, s := rand.New(rand.NewPCG(seed, 0)), &schedule{T: t}
		s.gate = New(0, func(version int64) { s.heard = append(s.heard, version) })
		for range 200 {
			before, first := count(s.readers), slices.Clone(s.writers[:min(len(s.writers), 1)])
			s.act(random)
			s.check()
			if len(first) == 1 && slices.Contains(s.writers, first[0]) {
				require.LessOrEqual(t, count(s.readers), before, "a reader has passed a waiting writer")
			}
		}
		require.Len(t, s.heard, int(s.version))
		require.True(t, slices.IsSorted(s.heard))
	}
}

// A waiter that is not looked at costs nothing. One whose least stamp is changed behind the
// gate's back shows whether it has been: the gate would let it in.
func TestComingAndGoingDoesNotLookAtOtherWaiters(t *testing.T) {
	g := newGate()
	sentinel := g.Read(wire.Stamp{Version: 1})
	sentinel.least = wire.Stamp{}
	var places []*Place
	for range 1000 {
		places = append(places, g.Read(wire.Stamp{}), g.Read(wire.Stamp{Version: 1}))
	}
	last := g.Read(wire.Stamp{})
	for range 1000 {
		places = append(places, g.Write(Update{}))
	}
	writer := g.Write(Update{})
	for _, p := range places {
		p.Leave()
	}
	last.Leave()
	assert.False(t, settled(sentinel))
	writer.Leave()
	assert.True(t, inside(sentinel), "the end of a writer's turn looks at each waiter once")
	assert.Empty(t, g.queued)
	assert.Zero(t, g.writers.Len())
}
