package rdma_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/pkg/rdma"
)

// chaoticJob is a model whose ranks are actors, and what has been seen of it.
type chaoticJob struct {
	*chaos
	Weights
	owners []*actor
	ids    []uint64
	model  rdma.Model

	mu    sync.Mutex
	seeds map[int64]uint64 // by version
}

// trainModel has ranks take steps, some of which fail or move their tensors, while others read and
// write the model. A read that succeeds checks its own bytes, and one with enough time has to succeed.
func (c *chaos) trainModel(random *rand.Rand) {
	j := &chaoticJob{chaos: c, Weights: Weights{2 + random.IntN(2), 1 + random.IntN(8), 1 + random.IntN(1<<random.IntN(18)), random.IntN(4)}}
	j.seeds = map[int64]uint64{0: 0}
	defer j.dropRanks()
	if !j.expose(random) {
		return
	}
	var readers, writer sync.WaitGroup
	var trained atomic.Bool
	for _, group := range []*sync.WaitGroup{&readers, &readers, &writer} {
		own := rand.New(rand.NewPCG(random.Uint64(), 0))
		group.Go(func() {
			for !trained.Load() && !j.broken() {
				j.moveAtRandom(own, group == &writer)
			}
		})
	}
	const steps = 8
	numbered := random.IntN(3) == 0
	for step := range uint64(steps) {
		j.step(random, step+1, numbered, 6)
	}
	trained.Store(true)
	writer.Wait()
	j.step(random, steps+1, numbered, 0) // which a read may be waiting for
	readers.Wait()
	if moved, ok := j.move(c.anyHolder(random), ModelMove{Timeout: patience}); ok && moved.Seed != steps+1 {
		c.Errorf("STALE WEIGHTS: seed %d was read after step %d", moved.Seed, steps+1)
	} else if ok {
		c.count("model")
	}
}

func (j *chaoticJob) expose(random *rand.Rand) bool {
	parts := make([]rdma.Model, j.Ranks)
	for rank := range parts {
		owner := j.anyHolder(random)
		spec := RankSpec{Weights: j.Weights, Rank: rank, Shared: random.IntN(3) == 0, GPU: useGPU && random.IntN(2) == 0}
		if !j.ask(owner, "NewRank", spec, &parts[rank]) {
			return false
		}
		j.owners, j.ids = append(j.owners, owner), append(j.ids, parts[rank].Buffers()[0].ID())
		j.model = must(rdma.MergeModels(parts[:rank+1]...))
	}
	return true
}

func (j *chaoticJob) dropRanks() {
	for rank, versions := range j.model.Buffers() {
		var o Outcome
		if j.ask(j.owners[rank], "Do", Step{Kind: "drop", Buffer: versions, Timeout: patience}, &o) && o.Kinds != nil {
			j.Errorf("a model's drop failed: %s", o.Message)
		}
	}
}

func (j *chaoticJob) broken() bool {
	return slices.ContainsFunc(j.owners, func(a *actor) bool { return a.killed.Load() })
}

// step runs one step on every rank, each at its own moment. It fails on one in every failOneIn, or on none.
func (j *chaoticJob) step(random *rand.Rand, seed uint64, numbered bool, failOneIn int) {
	var ranks sync.WaitGroup
	defer ranks.Wait()
	for rank, owner := range j.owners {
		t := Training{Rank: j.ids[rank], Seed: seed, Fails: failOneIn > 0 && random.IntN(failOneIn) == 0, Moves: random.IntN(3) == 0, Extra: j.Extra}
		t.EvictAfter = time.Duration(random.IntN(2)) * time.Microsecond
		if numbered {
			t.Version = 1e6 * int64(seed)
		}
		pause := time.Duration(random.IntN(10_000)) * time.Microsecond
		ranks.Go(func() {
			time.Sleep(pause)
			var complaint string
			if !j.ask(owner, "AskToUpdate", t, nil) || !j.ask(owner, "BeginUpdate", t, &complaint) {
				return
			}
			if complaint != "" && t.EvictAfter != 0 { // a writer was in the way for longer than that allows
				t.EvictAfter, complaint = 0, ""
				if !j.ask(owner, "AskToUpdate", t, nil) || !j.ask(owner, "BeginUpdate", t, &complaint) {
					return
				}
			}
			if complaint != "" {
				j.Errorf("an update could not begin: %s", complaint)
			} else {
				j.ask(owner, "EndUpdate", t, nil)
			}
		})
	}
}

func (j *chaoticJob) moveAtRandom(random *rand.Rand, writes bool) {
	m := ModelMove{Writes: writes, Seed: 1000 + uint64(random.Uint32()>>8), Timeout: time.Duration(1+random.IntN(200)) * time.Millisecond}
	if writes {
		time.Sleep(time.Duration(random.IntN(100)) * time.Millisecond)
	}
	if random.IntN(2) == 0 {
		m.Timeout = patience
	} else if random.IntN(2) == 0 {
		m.Timeout, m.Cancels = m.Timeout/20, true
	}
	j.move(j.anyHolder(random), m)
}

func (j *chaoticJob) move(a *actor, m ModelMove) (moved Moved, ok bool) {
	m.Weights, m.Model = j.Weights, j.model
	if !j.ask(a, "MoveModel", m, &moved) {
		return moved, false
	}
	kind := map[bool]string{false: "model read", true: "model write"}[m.Writes]
	if moved.Kinds != nil {
		excused := map[string]bool{
			givenUp(m.Cancels): m.Timeout != patience,
			"unreachable":      j.broken() || m.Writes && strings.Contains(moved.Message, "may or may not have counted"),
		}
		if !excused[moved.Kinds[0]] {
			j.Errorf("a %s failed for no reason: %s", kind, moved.Message)
		}
		j.count(kind + " " + moved.Kinds[0])
		return moved, false
	}
	j.count(kind)
	j.mu.Lock()
	defer j.mu.Unlock()
	if known, seen := j.seeds[moved.Value]; seen && known != moved.Seed {
		j.Errorf("version %d has had seeds %d and %d", moved.Value, known, moved.Seed)
	}
	j.seeds[moved.Value] = moved.Seed
	return moved, true
}
