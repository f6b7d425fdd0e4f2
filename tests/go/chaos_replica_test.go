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

// expectedOfReplicas is what has to happen to them on the routes of this run.
func expectedOfReplicas() []string {
	expected := []string{"replicas", "restart", "replica pull", "replica apply", "replica move", "replica change", "replica spoil"}
	onNetwork := func(route string) bool { return route == "tcp" || route == "tls" }
	if slices.ContainsFunc(routes(), onNetwork) {
		expected = append(expected, "delta")
	}
	if slices.ContainsFunc(routes(), onNetwork) || slices.Contains(routes(), "ibverbs") {
		expected = append(expected, "sharing")
	}
	return expected
}

// chaoticRun is one life of a trainer, whose ranks are actors.
type chaoticRun struct {
	Blueprint
	owners  []*actor
	model   rdma.Model
	version int64
}

func (r *chaoticRun) broken() bool {
	return slices.ContainsFunc(r.owners, func(a *actor) bool { return a.killed.Load() })
}

// chaoticEngine is a replica in an actor.
type chaoticEngine struct {
	*actor
	StateSpec
	id        uint64
	blueprint Blueprint // whose Run is that of the version in its state
	fetched   uint64    // the Run of the version that an apply would put there
	claim     [2]int64  // the Run and version that it has last had
	spoiled   [2]int64  // those that its user has overwritten in secret
}

// serveReplicas has a trainer take steps, and start again at any number, while replicas pull, fetch and apply
// and their users change them. Whenever one names a version, it has to have that trainer's bytes of it.
func (c *chaos) serveReplicas(random *rand.Rand) {
	run := c.startRun(random, 1, int64(random.IntN(2*era)))
	if run == nil {
		return
	}
	defer func() { c.endRun(run) }()
	forms := []form{{}, {}, {transposed: true}, {dtype: "bfloat16"}, {dtype: "float64"}, {among: 2, slice: 1}, {keys: []string{"b"}}, {private: true}}
	common := oneOf(random, forms...)
	var engines []*chaoticEngine
	for range 3 {
		f := oneOf(random, common, common, oneOf(random, forms...))
		f.finds = true
		e := &chaoticEngine{actor: c.anyHolder(random), StateSpec: run.state(f), id: lastEngine.Add(1), blueprint: run.Blueprint}
		var complaint string
		if c.ask(e.actor, "NewReplica", Hiring{Found{e.id, run.model, run.Run}, e.StateSpec, useGPU && random.IntN(2) == 0}, &complaint) {
			defer c.order(e, Order{Kind: "close", Timeout: patience})
			engines = append(engines, e)
		}
	}

	var users sync.WaitGroup
	var trained atomic.Bool
	for _, e := range engines {
		own := rand.New(rand.NewPCG(random.Uint64(), 0))
		users.Go(func() {
			for !trained.Load() && !e.killed.Load() && !c.Failed() {
				c.useAtRandom(e, own)
			}
		})
	}
	for step := 0; step < 6 || run.broken(); step++ {
		time.Sleep(time.Duration(random.IntN(100)) * time.Millisecond)
		if !run.broken() && random.IntN(5) > 0 {
			c.stepRun(run, random, random.IntN(8) == 0)
		} else if next := c.startRun(random, run.Run+1, oneOf(random, run.version, int64(random.IntN(2*era)))); next != nil {
			c.endRun(run)
			run = next
			for _, e := range engines {
				c.ask(e.actor, "Announce", Found{e.id, run.model, run.Run}, nil)
			}
			c.count("restart")
		}
	}
	c.stepRun(run, random, false)
	trained.Store(true)
	users.Wait()
	c.requireCaughtUp(run, engines)
}

// requireCaughtUp pulls until each replica has the last version, which no timeout may then keep from it.
func (c *chaos) requireCaughtUp(run *chaoticRun, engines []*chaoticEngine) {
	for _, e := range engines {
		for end := time.Now().Add(patience); !run.broken() && !e.killed.Load(); {
			// A pull with a Find would wait out its timeout for a trainer that is killed now.
			seen, ok := c.order(e, Order{Kind: "pull", Timeout: 2 * time.Second})
			if ok && seen.Follows == run.Run && seen.Value == run.version {
				c.count("replicas")
				break
			}
			if c.Failed() || time.Now().After(end) || ok && (run.Copies == 0 || seen.Follows != run.Run) && !run.broken() {
				c.Errorf("STALE WEIGHTS: version %d of run %d, after version %d of run %d. %s", seen.Value, seen.Follows, run.version, run.Run, seen.Message)
				break
			}
		}
	}
}

// startRun returns nil if an owner was killed first.
func (c *chaos) startRun(random *rand.Rand, number uint64, version int64) *chaoticRun {
	r := &chaoticRun{Blueprint: layers(2, 1+random.IntN(2), oneOf(random, 0, 1, 2, 2, 2, 3)), version: version}
	r.Run = number
	for at := range r.Tensors {
		r.Tensors[at].Shape[1] = 160
	}
	parts := make([]rdma.Model, r.Ranks)
	for rank := range parts {
		owner := c.anyHolder(random)
		if !c.ask(owner, "StartPublishing", Publication{Blueprint: r.Blueprint, Rank: rank, Version: version, GPU: useGPU}, &parts[rank]) {
			c.endRun(r)
			return nil
		}
		r.owners, r.model = append(r.owners, owner), must(rdma.MergeModels(parts[:rank+1]...))
	}
	return r
}

func (c *chaos) endRun(r *chaoticRun) {
	for rank, versions := range r.model.Buffers() {
		var o Outcome
		if c.ask(r.owners[rank], "Do", Step{Kind: "drop", Buffer: versions, Timeout: patience}, &o) && o.Kinds != nil {
			c.Errorf("a model's drop failed: %s", o.Message)
		}
	}
}

// stepRun runs one step on each rank in turn. If it fails, it does so on the first.
func (c *chaos) stepRun(r *chaoticRun, random *rand.Rand, fails bool) {
	r.version += oneOf[int64](random, 1, 1, 1, 2, era)
	for rank, versions := range r.model.Buffers() {
		p := Publication{r.Blueprint, versions.ID(), rank, r.version, fails && rank == 0, random.IntN(4) == 0, useGPU}
		c.ask(r.owners[rank], "Publish", p, nil)
	}
}

func (c *chaos) useAtRandom(e *chaoticEngine, random *rand.Rand) {
	time.Sleep(time.Duration(random.IntN(60)) * time.Millisecond)
	o := Order{Kind: oneOf(random, "pull", "pull", "pull", "pull", "fetch", "fetch", "fetch", "move", "change", "spoil")}
	o.Array, o.Timeout = random.IntN(len(e.Arrays)), oneOf(random, time.Second, time.Second, time.Duration(1+random.IntN(20_000))*time.Microsecond)
	o.Cancels = random.IntN(2) == 0
	if random.IntN(20) == 0 {
		o.AtLeast = int64(random.IntN(3 * era))
	}
	if _, ok := c.order(e, o); ok && o.Kind == "fetch" && random.IntN(4) > 0 || random.IntN(10) == 0 {
		c.order(e, Order{Kind: "apply", Timeout: patience})
	}
}

// order checks all that can be seen of a replica afterwards, and reports whether the operation succeeded.
func (c *chaos) order(e *chaoticEngine, o Order) (seen Seen, ok bool) {
	if o.ID = e.id; !c.ask(e.actor, "Operate", o, &seen) {
		return seen, false
	}
	fills := o.Kind == "pull" || o.Kind == "apply"
	switch ok = seen.Kinds == nil; {
	case !ok && seen.Kinds[0] == givenUp(o.Cancels) && o.Timeout != patience:
		c.count("replica " + seen.Kinds[0])
	case !ok && o.Kind == "apply" && (strings.Contains(seen.Message, "nothing to apply") || seen.Message == rdma.ErrNotFetched.Error()):
	case !ok:
		c.Errorf("a replica's %s failed for no reason: %s", o.Kind, seen.Message)
	case fills && seen.Version != seen.Value, (o.Kind == "pull" || o.Kind == "fetch") && seen.Value < o.AtLeast:
		c.Errorf("a %s of at least %d gave %d, and left version %d", o.Kind, o.AtLeast, seen.Value, seen.Version)
	default:
		c.count("replica " + o.Kind)
	}
	if ok && (o.Kind == "pull" || o.Kind == "fetch") {
		e.fetched = seen.Follows
	}
	if ok && fills {
		e.blueprint.Run = e.fetched
	}
	if seen.Version >= 0 {
		e.claim = [2]int64{int64(e.blueprint.Run), seen.Version}
	}
	if o.Kind == "spoil" {
		e.spoiled = e.claim
	}
	if seen.Version >= 0 && e.claim != e.spoiled && !slices.Equal(seen.Sums, e.sums(&e.blueprint, seen.Version)) {
		c.Errorf("WRONG BYTES for version %d of run %d, after a %s: %s", seen.Version, e.blueprint.Run, o.Kind, seen.Message)
	}
	if seen.FromReplicas > 0 {
		c.count("sharing")
	}
	if seen.SavedByDeltas > 0 {
		c.count("delta")
	}
	return seen, ok
}
