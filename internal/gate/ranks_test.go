package gate

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
)

// job is ranks that run the same steps, each at its own pace.
type job struct {
	gates    []*Gate
	steps    []int64 // that each has run
	weights  []int64 // a step's number, minus a write's, or garbage
	numbered bool
	writes   int64
}

const garbage = 1 << 40

func newJob(ranks int, numbered bool) *job {
	j := &job{steps: make([]int64, ranks), weights: make([]int64, ranks), numbered: numbered}
	for range ranks {
		j.gates = append(j.gates, newGate())
	}
	return j
}

func (j *job) step(rank int, succeeds bool) {
	j.steps[rank]++
	update(j.gates[rank], Update{Numbered: j.numbered, Version: 1000 * j.steps[rank]}, succeeds)
	if j.weights[rank] = garbage; succeeds {
		j.weights[rank] = j.steps[rank]
	}
}

// write is a merged write, as package session makes it. It is cut off from a rank that does not commit.
func (j *job) write(commits func(rank int) bool) {
	var places []*Place
	var writes int64
	for _, g := range j.gates {
		p := g.Write(Update{Remote: true})
		places, writes = append(places, p), max(writes, p.State().Next.Writes+1)
	}
	j.writes++
	for rank, p := range places {
		p.Start()
		if j.weights[rank] = garbage; commits(rank) {
			j.weights[rank] = -j.writes
			p.Commit(writes)
		}
		p.Leave()
	}
}

func (j *job) read() (version int64, agreed bool) {
	var states []wire.GateState
	for _, g := range j.gates {
		p := g.Read(wire.Stamp{})
		states = append(states, p.State())
		p.Leave()
	}
	_, agreed = Target(states, true)
	return Version(states), agreed
}

func (j *job) caughtUp() int64 {
	var states []wire.GateState
	for _, g := range j.gates {
		states = append(states, g.State())
	}
	_, version := Slowest(states)
	return version
}

// goodStep brings every rank to one step that succeeds.
func (j *job) goodStep() {
	next := slices.Max(j.steps) + 1
	for rank := range j.gates {
		for j.steps[rank] < next {
			j.step(rank, true)
		}
	}
}

func TestRanksThatAgreeHoldOneStepAndAgreeAgainAtTheNextGoodOne(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		j, failures := newJob(2+random.IntN(3), random.IntN(3) == 0), random.IntN(2) == 0
		succeeds := func(int) bool { return !failures || random.IntN(4) > 0 }
		seen, last := map[int64]int64{}, int64(0)
		for range 40 {
			roll := random.IntN(10)
			switch {
			case roll == 0:
				j.goodStep()
			case roll < 3:
				j.write(succeeds)
			default:
				j.step(random.IntN(len(j.gates)), succeeds(0))
			}
			version, agreed := j.read()
			require.True(t, agreed || roll != 0, "seed %d: no agreement after a good step", seed)
			require.LessOrEqual(t, j.caughtUp(), version)
			if !agreed {
				continue
			}
			weights := slices.Compact(slices.Clone(j.weights))
			require.True(t, len(weights) == 1 && weights[0] != garbage, "seed %d: ranks agree with %v", seed, j.weights)
			if known, ok := seen[version]; ok {
				require.Equal(t, known, weights[0], "seed %d: one version has two meanings", seed)
			}
			require.GreaterOrEqual(t, version, last)
			require.Equal(t, version, j.caughtUp(), "seed %d: a wait would not end", seed)
			seen[version], last = weights[0], version
		}
	}
}

func TestWithoutFailuresVersionsCountUpdatesAsInTheFirstRelease(t *testing.T) {
	random, j := rand.New(rand.NewPCG(1, 0)), newJob(3, false)
	for updates := int64(1); updates < 100; updates++ {
		if random.IntN(2) == 0 {
			j.goodStep()
		} else {
			j.write(func(int) bool { return true })
		}
		version, agreed := j.read()
		require.True(t, agreed)
		require.Equal(t, updates, version)
	}
}

func TestRankThatIsOnlyWrittenAgreesWithOneThatSteps(t *testing.T) {
	j := newJob(2, false)
	for want := int64(1); want < 4; want++ {
		update(j.gates[0], Update{Remote: true}, true)
		update(j.gates[1], Update{}, true)
		version, agreed := j.read()
		assert.True(t, agreed)
		assert.Equal(t, want, version)
	}
}

func TestWriteToOneRankDoesNotPairItWithTheOthersNextStep(t *testing.T) {
	j := newJob(2, false)
	update(j.gates[0], Update{Remote: true}, true)
	j.goodStep()
	_, agreed := j.read()
	assert.True(t, agreed)
	j.step(1, true)
	_, agreed = j.read()
	assert.False(t, agreed)
}

func TestOwnersNumberIsNotPairedWithAWriteThatHappenedToReachIt(t *testing.T) {
	j := newJob(2, false)
	update(j.gates[0], Update{Remote: true}, true)
	update(j.gates[1], Update{Numbered: true, Version: 1}, true)
	_, agreed := j.read()
	assert.False(t, agreed)
}

func TestRankThatMissedAWriteHasNotCaughtUpWithAStepThatItHasNotRun(t *testing.T) {
	j := newJob(2, false)
	update(j.gates[0], Update{Remote: true}, false)
	j.write(func(int) bool { return true })
	j.step(1, true)
	assert.EqualValues(t, 1, j.caughtUp())
	j.step(0, true)
	assert.EqualValues(t, 2, j.caughtUp())
}
