package simulator

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"monarch_rdma/internal/chain"
)

func mustRun(t *testing.T, c Config) Result {
	t.Helper()
	r, err := Run(c)
	if err != nil {
		t.Fatalf("%v: %+v", err, c)
	}
	return r
}

func TestReplicasThatCannotShareTakeOneTEach(t *testing.T) {
	for _, n := range []int{1, 8} {
		c := Ethernet(n, 50e6)
		c.Readers = n
		if r := mustRun(t, c); math.Abs(r.Time/float64(n)-1) > 0.03 || math.Abs(r.Copies/float64(n)-1) > 0.03 {
			t.Errorf("%d readers: %+v", n, r)
		}
	}
}

func TestRoundTripsHashingAndMessagesCostTime(t *testing.T) {
	for name, change := range map[string]func(*Config){
		"round trips": func(c *Config) { c.RoundTrip = 100 * time.Millisecond },
		"hashing":     func(c *Config) { c.HashRate = c.Rate / 2 },
		"messages":    func(c *Config) { c.MessageTime = 10 * time.Millisecond },
	} {
		c := Ethernet(8, 50e6)
		change(&c)
		if r := mustRun(t, c); r.Time < 1.5 {
			t.Errorf("costly %s: %+v", name, r)
		}
	}
}

func TestASeedFixesTheResult(t *testing.T) {
	c := Faulty(Ethernet(8, 50e6), Slow, time.Second, false)[1]
	first, again := mustRun(t, c), mustRun(t, c)
	c.Seed++
	if other := mustRun(t, c); first != again || first == other {
		t.Fatalf("%+v, then %+v, and with another seed %+v", first, again, other)
	}
}

func TestScenariosMeetTheirTargets(t *testing.T) {
	for _, s := range Small() {
		if s.Target == 0 {
			continue
		}
		var configs []Config
		for i, c := range s.Configs {
			c.Bytes, c.Rate = int64(float64(c.Bytes)*50e6/8/c.Rate), 50e6/8 // the same T in fewer blocks
			if len(s.Configs) == 2 || i%3 == 2 {
				configs = append(configs, c)
			}
		}
		s.Configs = configs
		r, err := s.Worst(1)
		healthy := s.Configs[0].Faults == nil
		if err != nil || r.Time > s.Target || r.GaveUp > 0 || healthy && r.Copies > 1.05 {
			t.Errorf("%s: %+v, %v; the target is %v", s.Name, r, err, s.Target)
		}
	}
}

// Cutting the replicas and the model alike keeps the chain's share of the time.
func TestAClusterMeetsItsTargetAtASmallerScale(t *testing.T) {
	few, many := Cluster(2), Cluster(50)
	few.Bytes /= 20
	many.Bytes /= 20
	if a, b := mustRun(t, few), mustRun(t, many); b.Time > 1.5 || b.Copies > 1.05 || b.Control > 2*a.Control {
		t.Fatalf("2 replicas: %+v; 50: %+v", a, b)
	}
}

func TestAHeadThatIsSlowFromTheStartOfTheFirstPullIsFound(t *testing.T) {
	c := Ethernet(8, 50e6)
	c.Faults = []Fault{{Harm: Slow, Victim: 0}}
	if r := mustRun(t, c); r.Time > 1.4 {
		t.Fatalf("%+v", r)
	}
}

func TestASlowTrainerDoesNotMakeTheChainRotate(t *testing.T) {
	c := Ethernet(8, 50e6)
	changes := func() (n int) {
		r, err := run(c, func(*chain.Schedule) { n++ })
		if err != nil || r.Time > 10.5 {
			t.Fatalf("%+v, %v", r, err)
		}
		return n
	}
	c.Warm = true
	healthy := changes()
	c.Faults = []Fault{{Harm: Slow, Victim: Trainer}}
	if slow := changes(); slow > healthy+3 {
		t.Fatalf("sources changed %d times, and %d with a healthy trainer", slow, healthy)
	}
}

func TestEveryLiveReplicaFinishesAndSourcesNeverFormACycle(t *testing.T) {
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 1))
		within := func(d time.Duration) time.Duration { return time.Duration(random.Int64N(int64(d))) }
		c := Ethernet(2+random.IntN(12), 20e6)
		c.Seed, c.Warm, c.Variation, c.Spread = seed, seed%2 == 0, random.Float64()/2, within(3*time.Second)
		c.PerHost, c.Layouts, c.Readers = 1+random.IntN(3), 1+random.IntN(3), random.IntN(3)
		c.Patches = float64(random.IntN(2)) / 2
		for range random.IntN(6) {
			f := Fault{Harm: Harm(random.IntN(5)), Victim: random.IntN(c.Replicas+1) - 1, At: within(4 * time.Second)}
			if random.IntN(2) == 0 {
				f.For = within(3 * time.Second)
			}
			c.Faults = append(c.Faults, f)
		}
		_, err := run(c, func(s *chain.Schedule) {
			if hasCycle(s, c.Replicas) {
				t.Fatalf("a cycle: %+v", c)
			}
		})
		if err != nil {
			t.Fatalf("%v: %+v", err, c)
		}
	}
}

func hasCycle(s *chain.Schedule, replicas int) bool {
	entered, left := make([]bool, replicas+1), make([]bool, replicas+1)
	var visit func(id uint64) bool
	visit = func(id uint64) bool {
		if entered[id] {
			return !left[id]
		}
		entered[id] = true
		sources, _ := s.Sources(id)
		for _, source := range sources {
			if visit(source.Member) {
				return true
			}
		}
		left[id] = true
		return false
	}
	for id := range replicas {
		if visit(uint64(id + 1)) {
			return true
		}
	}
	return false
}
