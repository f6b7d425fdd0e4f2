package rdma_test

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/rpc"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"monarch_rdma/pkg/rdma"
)

var (
	chaosTime = flag.Duration("chaos.time", 10*time.Second, "how long TestChaos runs")
	chaosSeed = flag.Uint64("chaos.seed", 1, "the seed of TestChaos's choices")
)

const (
	// holders is how many actors both own and hold. One more only owns, and is short of descriptors and stages.
	holders            = 5
	cramped            = holders
	crampedDescriptors = 48
	// maxMessage is the most that an error may say, however many operations have failed.
	maxMessage = 4096
)

// actor is one process of the chaos test.
type actor struct {
	*process
	cramped bool
	killed  atomic.Bool // set just before
}

// modelled is a buffer and what must be true of it.
type modelled struct {
	rdma.Buffer
	owner             *actor
	dropping, dropped atomic.Bool // set before a drop begins, and after it succeeds

	mu   sync.RWMutex // shared by reads, exclusive for a write
	want []byte
	// After a failed write, each byte is from want or from one of these. Only that
	// writer's next success is sure to be the last word.
	maybe  [][]byte
	writer *actor
}

type chaos struct {
	*testing.T
	actors  [holders + 1]atomic.Pointer[actor]
	stall   rdma.Buffer // its owner is always frozen, so a first contact with it never ends
	buffers [16]atomic.Pointer[modelled]
	hub     atomic.Pointer[modelledHub]

	mu    sync.Mutex
	tally map[string]int
}

// TestChaos has processes on mixed routes create, read, write and drop at random,
// with short timeouts and cancels, while they are killed, frozen and cut off. Meanwhile they go
// through the episodes, one after another, train a model, and keep replicas of another.
// The seed fixes the choices, though not their timing.
func TestChaos(t *testing.T) {
	c := &chaos{T: t, tally: map[string]int{}}
	for i := range c.actors {
		c.replace(i)
	}
	frozen := startProcess(t, routes()[0], fallbackVariable())
	c.stall = frozen.exposeAll(Exposure{Size: 8})[0]
	frozen.freeze()

	// On a slow machine it goes on until everything has happened.
	expected := []string{"read", "write", "drop", "add", "pull", "freeze", "cut", "model", "model read", "model write",
		"read cancelled", "write cancelled"}
	for _, e := range episodes {
		expected = append(expected, e.name)
	}
	expected = append(expected, expectedOfReplicas()...)
	var all sync.WaitGroup
	end := time.Now().Add(*chaosTime)
	goesOn := func() bool {
		return !t.Failed() && (time.Now().Before(end) || time.Since(end) < patience && c.missing(expected) != nil)
	}
	for worker := range uint64(12) {
		all.Go(func() {
			random := rand.New(rand.NewPCG(*chaosSeed, worker))
			for round := 0; goesOn(); round++ {
				switch worker {
				case 0:
					c.disturb(random)
				case 1, 2, 3:
					c.coordinate(random)
				case 4:
					if e := episodes[round%len(episodes)]; e.play(c, random) {
						c.count(e.name)
					}
				case 10:
					c.trainModel(random)
				case 11:
					c.serveReplicas(random)
				default:
					c.operate(random)
				}
			}
		})
	}
	all.Wait()
	t.Log(c.tally)
	assert.Empty(t, c.missing(expected), "these never happened")
}

func (c *chaos) missing(expected []string) (missing []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, what := range expected {
		if c.tally[what] == 0 {
			missing = append(missing, what)
		}
	}
	return missing
}

func (c *chaos) anyHolder(random *rand.Rand) *actor { return c.actors[random.IntN(holders)].Load() }

func (c *chaos) anyOwner(random *rand.Rand) *actor {
	return c.actors[random.IntN(len(c.actors))].Load()
}

func (c *chaos) count(what string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tally[what]++
}

func (c *chaos) replace(i int) {
	if old := c.actors[i].Load(); old != nil {
		old.killed.Store(true)
		old.kill()
	}
	// Two of the holders and the cramped owner are on the first route, so that they can meet there.
	p := startProcess(c, routes()[i%holders%len(routes())], fallbackVariable())
	// An owner cannot close a connection over ibverbs to make room.
	if i == cramped && routes()[0] != "ibverbs" {
		p.call("LimitDescriptors", uint64(crampedDescriptors), nil)
	}
	c.actors[i].Store(&actor{process: p, cramped: i == cramped})
}

// fallbackVariable lets processes on different routes meet over TCP.
func fallbackVariable() string {
	return fmt.Sprint("MONARCH_RDMA_ALLOW_TCP_FALLBACK=", len(routes()) > 1 || routes()[0] != "ibverbs")
}

// create returns a new buffer, or nil if its owner was killed first.
func (c *chaos) create(owner *actor, size int, random *rand.Rand) *modelled {
	e := Exposure{Size: size, Seed: uint64(random.Uint32())}
	if !owner.cramped { // these take descriptors of their own
		e.Shared, e.GPU = random.IntN(3) == 0, useGPU && random.IntN(2) == 0
	}
	b := &modelled{owner: owner, want: pattern(e.Size, e.Seed)}
	if !c.ask(owner, "Create", e, &b.Buffer) {
		return nil
	}
	return b
}

// drop reports whether the drop succeeded. If it did, the owner has to have released the memory, or be dead.
func (c *chaos) drop(a *actor, b *modelled, timeout time.Duration) bool {
	b.dropping.Store(true)
	_, ok := c.step(a, b, Step{Kind: "drop", Buffer: b.Buffer, Timeout: timeout})
	if ok {
		c.requireReleased(b)
	}
	return ok
}

func (c *chaos) requireReleased(b *modelled) {
	if released := false; c.ask(b.owner, "Released", b.ID(), &released) && !released {
		c.Errorf("a drop succeeded, but its owner lives and has not released %v", b.Buffer)
	}
}

func (c *chaos) disturb(random *rand.Rand) {
	time.Sleep(time.Duration(random.IntN(60)) * time.Millisecond)
	c.ask(c.anyOwner(random), "LookAround", true, new(int))
	i := random.IntN(len(c.actors))
	switch a, roll := c.actors[i].Load(), random.IntN(20); {
	case roll == 0:
		c.replace(i)
		c.count("kill")
	case roll < 8:
		_ = a.cmd.Process.Signal(syscall.SIGSTOP)
		time.Sleep(time.Duration(random.IntN(120)) * time.Millisecond)
		_ = a.cmd.Process.Signal(syscall.SIGCONT)
		c.count("freeze")
	default:
		c.ask(a, "Cut", random.Uint64(), nil)
		c.count("cut")
	}
}

// ask reports false if the actor was killed first.
func (c *chaos) ask(a *actor, method string, argument, reply any) bool {
	err := a.rpc.Call("Child."+method, argument, reply)
	if _, complaint := errors.AsType[rpc.ServerError](err); complaint || err != nil && !a.killed.Load() {
		c.Errorf("%s: %v", method, err)
	}
	return err == nil
}

func (c *chaos) operate(random *rand.Rand) {
	slot, a := &c.buffers[random.IntN(len(c.buffers))], c.anyHolder(random)
	b := slot.Load()
	if b == nil {
		b = c.create(c.anyOwner(random), 1+random.IntN(1<<(4+random.IntN(19))), random)
		if b != nil && !slot.CompareAndSwap(nil, b) {
			c.drop(a, b, patience)
		}
		return
	}
	s := Step{Buffer: b.Buffer, Pieces: 1 + random.IntN(1<<random.IntN(12)), Seed: uint64(random.Uint32()), Timeout: patience}
	s.Strided, s.GPU = random.IntN(6) == 0, useGPU && random.IntN(2) == 0
	if random.IntN(4) == 0 {
		s.Timeout, s.Cancels = time.Duration(1+random.IntN(1<<random.IntN(15)))*time.Microsecond, random.IntN(2) == 0
	}
	switch roll := random.IntN(40); {
	case roll == 0 || (b.dropped.Load() || b.owner.killed.Load()) && roll < 12:
		if c.drop(a, b, s.Timeout) && b.dropped.Swap(true) {
			slot.CompareAndSwap(b, nil)
		}
	case roll < 24:
		c.read(a, b, s, random)
	default:
		c.write(a, b, s, random)
	}
}

// step runs an operation, checks that its errors have a cause, and reports whether it succeeded.
func (c *chaos) step(a *actor, b *modelled, s Step) (o Outcome, ok bool) {
	wasDropped := b.dropped.Load()
	if !c.ask(a, "Do", s, &o) {
		return o, false
	}
	excused := map[string]bool{
		givenUp(s.Cancels): s.Timeout != patience,
		"dropped":          b.dropping.Load() && s.Kind != "drop",
		"unreachable":      b.owner.killed.Load() && s.Kind != "drop",
	}
	switch {
	case slices.ContainsFunc(o.Kinds, func(kind string) bool { return !excused[kind] }):
		c.Errorf("a %s failed for no reason: %s", s.Kind, o.Message)
	case len(o.Message) > maxMessage:
		c.Errorf("a message of %d bytes: %.200s", len(o.Message), o.Message)
	case o.Kinds != nil:
		c.count(s.Kind + " " + o.Kinds[0])
	case wasDropped && s.Kind != "drop" && !b.owner.killed.Load():
		c.Errorf("a %s succeeded after a drop", s.Kind)
	default:
		c.count(s.Kind)
	}
	return o, o.Kinds == nil
}

func (c *chaos) read(a *actor, b *modelled, s Step, random *rand.Rand) {
	b.mu.RLock()
	defer b.mu.RUnlock()
	from := random.IntN(b.Size()) * random.IntN(2)
	s.Kind = "read"
	s.Buffer, _ = b.Slice(from, b.Size())
	o, ok := c.step(a, b, s)
	if !ok || bytes.Equal(o.Data, b.want[from:]) {
		return
	}
	for i, got := range o.Data {
		if got != b.want[from+i] && !slices.ContainsFunc(b.maybe, func(m []byte) bool { return m[from+i] == got }) {
			c.Errorf("WRONG BYTE %#x at %d of %v, with %d failed writes pending", got, from+i, b.Buffer, len(b.maybe))
			return
		}
	}
}

func (c *chaos) write(a *actor, b *modelled, s Step, random *rand.Rand) {
	b.mu.Lock()
	defer b.mu.Unlock()
	from := random.IntN(b.Size()) * random.IntN(2)
	if b.writer != nil {
		if a, from = b.writer, 0; a.killed.Load() || len(b.maybe) > 4 {
			return
		}
	}
	s.Kind = "write"
	s.Buffer, _ = b.Slice(from, b.Size())
	written := slices.Concat(b.want[:from], pattern(b.Size()-from, s.Seed))
	if _, ok := c.step(a, b, s); ok {
		b.want, b.maybe, b.writer = written, nil, nil
	} else {
		b.maybe, b.writer = append(b.maybe, written), a
	}
}
