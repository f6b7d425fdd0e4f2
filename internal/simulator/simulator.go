// Package simulator runs the real chain.Schedule and chain.Pace against a model of
// replicas and their network, in simulated time. One Config always gives one Result.
//
// It charges for round trips, for hashing, and for each message: its bytes, its wait
// behind data on the same link, and the owner's time. It knows nothing of packet
// loss, of a congested switch, or of processes that compete for a core.
package simulator

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"monarch_rdma/internal/chain"
)

// Config is one pull of a model by a set of replicas. Rates are bytes of payload a second.
type Config struct {
	Seed     uint64
	Replicas int
	PerHost  int // replicas on each host
	// Layouts are dealt to the replicas in turn. A quarter of a replica's blocks are in
	// every layout, and the rest in its own alone.
	Layouts int
	Readers int   // how many replicas cannot serve
	Bytes   int64 // of each replica
	// Patches, if not 0, is the size of a delta as a share of its blocks.
	Patches float64

	Rate        float64       // of each host's link, each way
	Variation   float64       // each link is slower by a random share of Rate, up to this
	RoundTrip   time.Duration // on average; each host's part varies by a quarter
	HashRate    float64       // of each host
	MemoryRate  float64       // of the copies within a host
	MessageTime time.Duration // the owner's time for each request, one at a time

	Spread time.Duration // the replicas join at random within it
	Warm   bool          // a pull with no faults comes first, so the schedule knows the rate
	Faults []Fault
}

// Harm is what a Fault does.
type Harm int

// The harms. The slow ones cut a link of the victim's host to a tenth of its rate.
const (
	Kill Harm = iota
	Freeze
	Slow
	SlowUp
	SlowDown
)

// Victims other than a replica's index, which counts in order of joining.
const (
	Busiest = -1 // the replica that has sent the most
	Trainer = -2 // for slow links only
)

// Fault harms one victim.
type Fault struct {
	Harm   Harm
	Victim int
	At     time.Duration
	For    time.Duration // of a freeze; 0 is for ever
}

// Result is what a pull cost.
type Result struct {
	T      float64 `json:"t_seconds"` // one reader's plain read of the whole model
	Time   float64 `json:"time"`      // in T, until the last replica that was not harmed had finished
	Copies float64 `json:"copies"`    // of the model that left the trainer's host, messages included
	// Messages is what the owner received and sent, for each replica. Control leaves out
	// those that ask for blocks, which are about as many for any number of replicas.
	Messages float64 `json:"messages"`
	Control  float64 `json:"control_messages"`
	GaveUp   int     `json:"gave_up"` // replicas that turned to the owner after three failures
}

const forever = 1000 * time.Hour

type simulation struct {
	Config
	network
	owner     owner
	replicas  []*replica
	round     uint64
	blockSize int64
	blocks    int // of each replica
	pending   int // replicas that can still finish
	spare     []*batch
	observe   func(*chain.Schedule) // called when sources have changed
}

// Run simulates a pull. It fails if a replica that is alive does not finish.
func Run(c Config) (Result, error) { return run(c, nil) }

func run(c Config, observe func(*chain.Schedule)) (Result, error) {
	if err := c.check(); err != nil {
		return Result{}, err
	}
	schedule := new(chain.Schedule)
	random := rand.New(rand.NewPCG(c.Seed, 0))
	s := &simulation{Config: c, round: 1, observe: observe}
	if c.Warm {
		s.Faults, s.Patches = nil, 0
		if _, err := s.pull(schedule, random); err != nil {
			return Result{}, err
		}
		start := s.now + time.Second
		s = &simulation{Config: c, round: 2, observe: observe}
		s.now = start
	}
	return s.pull(schedule, random)
}

func (c Config) check() error {
	switch {
	case c.Replicas < 1 || c.PerHost < 1 || c.Layouts < 1 || c.Bytes < 1:
		return errors.New("the replicas, those on a host, the layouts and the size must each be at least 1")
	case !(c.Rate >= 1 && c.HashRate >= 1 && c.MemoryRate >= 1):
		return errors.New("each rate must be at least a byte a second")
	case !(c.Variation >= 0 && c.Variation < 1 && c.Patches >= 0 && c.Patches < 1):
		return errors.New("the variation and the size of patches must be from 0 to under 1")
	case c.RoundTrip < 0 || c.MessageTime < 0 || c.Spread < 0:
		return errors.New("a time cannot be negative")
	}
	for _, f := range c.Faults {
		if f.Victim >= c.Replicas || f.Victim < Trainer || f.Victim == Trainer && f.Harm < Slow {
			return fmt.Errorf("a fault cannot harm victim %d that way", f.Victim)
		}
	}
	return nil
}

func (c Config) modelBytes() int64 { return c.Bytes + c.Bytes*3/4*int64(c.Layouts-1) }

// T is how long one reader's plain read of the whole model takes.
func (c Config) T() time.Duration {
	return c.RoundTrip + duration(float64(c.modelBytes())/c.Rate)
}

func (s *simulation) pull(schedule *chain.Schedule, random *rand.Rand) (Result, error) {
	start := s.now
	s.build(schedule, random)
	for _, f := range s.Faults {
		s.at(start+f.At, func() { s.harm(f) })
	}
	// Long enough for each to read alone over a slow link.
	deadline := start + s.Spread + time.Minute + 20*time.Duration(s.Replicas)*s.T()
	for s.pending > 0 {
		if !s.step(deadline) {
			return Result{}, fmt.Errorf("%d replicas had not finished after %v", s.pending, s.now-start)
		}
	}
	s.owner.host.up.advance(s.now)
	result := Result{
		T:        s.T().Seconds(),
		Copies:   s.owner.host.up.carried / float64(s.modelBytes()),
		Messages: float64(s.owner.messages) / float64(s.Replicas),
		Control:  float64(s.owner.control) / float64(s.Replicas),
	}
	for _, r := range s.replicas {
		if !r.harmed {
			result.Time = max(result.Time, (r.finishedAt-start).Seconds()/result.T)
		}
		if r.failures >= maxFailures {
			result.GaveUp++
		}
	}
	// The last reports are still on their way.
	for end := s.now + chain.Interval; s.step(end); {
		continue
	}
	return result, nil
}

func (s *simulation) build(schedule *chain.Schedule, random *rand.Rand) {
	s.blockSize = chain.BlockSize(s.modelBytes())
	s.blocks = int((s.Bytes + s.blockSize - 1) / s.blockSize)
	newHost := func(id int) *host {
		h := &host{id: uint64(id), delay: time.Duration(float64(s.RoundTrip) / 4 * (0.75 + random.Float64()/2))}
		h.up.rate = s.Rate * (1 - s.Variation*random.Float64())
		h.down.rate = s.Rate * (1 - s.Variation*random.Float64())
		h.memory[0].rate, h.memory[1].rate = s.MemoryRate, s.MemoryRate
		h.up.tokens, h.down.tokens = burst, burst
		return h
	}
	s.owner = owner{schedule: schedule, host: newHost(0), hashed: make([]time.Duration, s.Layouts*s.blocks)}
	var hosts []*host
	for i := 0; i < s.Replicas; i += s.PerHost {
		hosts = append(hosts, newHost(len(hosts)+1))
	}
	joins := make([]time.Duration, s.Replicas)
	for i := range joins {
		joins[i] = s.now + time.Duration(random.Int64N(int64(s.Spread)+1))
	}
	slices.Sort(joins)
	for i, n := range random.Perm(s.Replicas) {
		r := &replica{simulation: s, id: uint64(i + 1), host: hosts[n/s.PerHost], layout: n % s.Layouts, serves: n >= s.Readers}
		s.replicas = append(s.replicas, r)
		s.at(joins[i], r.join)
	}
	s.pending = s.Replicas
}

func (s *simulation) harm(f Fault) {
	h := s.owner.host
	if f.Victim != Trainer {
		victim := slices.MaxFunc(s.replicas, func(a, b *replica) int { return cmp.Compare(a.sent, b.sent) })
		if f.Victim != Busiest {
			victim = s.replicas[f.Victim]
		}
		h = victim.host
		for _, r := range s.replicas {
			r.harmed = r.harmed || r == victim || r.host == h && f.Harm >= Slow
		}
		switch f.Harm {
		case Kill:
			victim.die()
		case Freeze:
			victim.freeze(cmp.Or(f.For, forever))
		}
	}
	if f.Harm == Slow || f.Harm == SlowUp {
		s.setRate(&h.up, s.Rate/10)
	}
	if f.Harm == Slow || f.Harm == SlowDown {
		s.setRate(&h.down, s.Rate/10)
	}
}

// offset is the bytes in a replica's first n blocks.
func (s *simulation) offset(n int) int64 { return min(int64(n)*s.blockSize, s.Bytes) }

// span says whether a block is in every layout, and where the run of its kind ends.
func (s *simulation) span(block int) (common bool, end int) {
	const period = 64
	if s.Layouts == 1 {
		return true, s.blocks
	}
	base := block - block%period
	if block < base+period/4 {
		return true, min(base+period/4, s.blocks)
	}
	return false, min(base+period, s.blocks)
}

// hash queues bytes for a host to hash, and returns when it will have.
func (s *simulation) hash(h *host, from time.Duration, bytes int64) time.Duration {
	h.hashing = max(h.hashing, from) + duration(float64(bytes)/s.HashRate)
	return h.hashing
}
