package rdma_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"monarch_rdma/pkg/rdma"
)

// An episode takes several steps, on buffers of its own, amid the chaos. It reports
// whether it got to its end, which the death of one of its actors may prevent.
var episodes = []struct {
	name string
	play func(*chaos, *rand.Rand) bool
}{
	{"turns", (*chaos).takeTurns},
	{"killed writer", (*chaos).killWriter},
	{"crowd for stages", (*chaos).crowdStages},
	{"drop beside waits", (*chaos).dropBesideWaits},
	{"huge failure", (*chaos).failHugely},
	{"messages", (*chaos).sendMessages},
}

// askOf is ask for a method that uses a buffer, and so may complain if that buffer's owner has been killed.
func (c *chaos) askOf(a *actor, b *modelled, method string, argument any) bool {
	var complaint string
	if !c.ask(a, method, argument, &complaint) {
		return false
	}
	if complaint != "" && !b.owner.killed.Load() {
		c.Errorf("%s: %s", method, complaint)
	}
	return complaint == ""
}

func complain(complaint *string, err error) error {
	if err != nil {
		*complaint = err.Error()
	}
	return nil
}

// Turns is an action whose first run is stuck, while later ones give up or wait.
type Turns struct {
	Stall, Target rdma.Buffer // the target is a counter and then eight more bytes
	Timeouts      []time.Duration
}

func (c *chaos) takeTurns(random *rand.Rand) bool {
	b := c.create(c.anyOwner(random), 16, random)
	if b == nil {
		return false
	}
	defer c.drop(c.anyHolder(random), b, patience)
	turns := Turns{Stall: c.stall, Target: b.Buffer}
	for range 1 + random.IntN(4) {
		turns.Timeouts = append(turns.Timeouts, time.Duration(1+random.IntN(3000))*time.Microsecond)
	}
	return c.askOf(c.anyHolder(random), b, "TakeTurns", turns)
}

func (c *Child) TakeTurns(turns Turns, complaint *string) error {
	return complain(complaint, c.takeTurns(turns))
}

func (c *Child) takeTurns(turns Turns) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	before, now := make([]byte, 16), make([]byte, 16)
	if err := c.manager.Read(ctx, before, turns.Target); err != nil {
		return err
	}
	if !useGPU { // an atomic goes out at the call only on a stream that is open already
		opening := c.manager.NewAction()
		must(0, opening.FetchAdd(turns.Target, make([]byte, 8), 0))
		if err := opening.Run(ctx); err != nil {
			return err
		}
	}
	requireUnchanged := func(culprit string) error {
		err := c.manager.Read(ctx, now, turns.Target)
		if err == nil && !bytes.Equal(before, now) {
			err = errors.New(culprit)
		}
		return err
	}
	stop := func(run *rdma.Transfer) {
		run.Cancel()
		<-run.Done()
	}

	action := c.manager.NewAction()
	defer action.Release()
	must(0, action.Read(make([]byte, 8), turns.Stall))
	first := must(action.Start(patience))
	defer stop(first)
	must(0, action.Write(must(turns.Target.Slice(8, 16)), []byte("its turn")))
	if !useGPU { // a GPU's memory takes no atomics
		must(0, action.FetchAdd(turns.Target, make([]byte, 8), 1))
	}
	for _, timeout := range turns.Timeouts {
		if err := must(action.Start(timeout)).Wait(ctx); !errors.Is(err, rdma.ErrTimeout) {
			return fmt.Errorf("a run that never had its turn ended with: %w", err)
		}
	}
	if err := requireUnchanged("a run that timed out before its turn has sent something"); err != nil {
		return err
	}
	last := must(action.Start(patience))
	defer stop(last)
	time.Sleep(turns.Timeouts[0])
	if err := requireUnchanged("two runs of one action overlapped"); err != nil {
		return err
	}

	// Now the last run has its turn, and is the only one to leave a trace.
	stop(first)
	for string(now[8:]) != "its turn" || !useGPU && word(now) == word(before) {
		if err := c.manager.Read(ctx, now, turns.Target); err != nil {
			return err
		}
	}
	// A read is not atomic, so it may have seen the counter in the middle of its change.
	if err := c.manager.Read(ctx, now, turns.Target); err != nil {
		return err
	}
	if added := word(now) - word(before); !useGPU && added != 1 {
		return fmt.Errorf("one run had its turn, and %d was added", added)
	}
	return nil
}

// killWriter kills a process in the middle of its writes. That must not hold up a drop, after
// which the owner's quarantine sees whether anything still lands.
func (c *chaos) killWriter(random *rand.Rand) bool {
	b := c.create(c.anyOwner(random), 1+random.IntN(8*mib), random)
	if b == nil {
		return false
	}
	writer := startProcess(c, routes()[random.IntN(len(routes()))], fallbackVariable())
	err := writer.rpc.Call("Child.HammerWrites", b.Buffer, nil)
	if err != nil && !b.owner.killed.Load() {
		c.Errorf("a new writer failed for no reason: %v", err)
	}
	time.Sleep(time.Duration(random.IntN(5000)) * time.Microsecond)
	writer.kill()
	return c.drop(c.anyHolder(random), b, patience) && err == nil
}

// crowdStages has the holders ask the cramped owner for more stages at once than it has.
func (c *chaos) crowdStages(random *rand.Rand) bool {
	b := c.create(c.actors[cramped].Load(), 300_000, random)
	if b == nil {
		return false
	}
	var all sync.WaitGroup
	for range crampedDescriptors / 2 {
		a, own := c.anyHolder(random), rand.New(rand.NewPCG(random.Uint64(), 0))
		all.Go(func() { c.read(a, b, Step{Strided: true, Timeout: patience}, own) })
	}
	all.Wait()
	return c.drop(c.anyHolder(random), b, patience) && !b.owner.killed.Load()
}

// Waits is a buffer to drop, while that many waits are open on a signal of the same owner.
type Waits struct {
	Buffer, Signal rdma.Buffer
	Count          int
}

func (c *chaos) dropBesideWaits(random *rand.Rand) bool {
	b := c.create(c.anyOwner(random), 8, random)
	waits := Waits{Count: 1 + random.IntN(2000)}
	if b == nil || !c.ask(b.owner, "NewSignal", true, &waits.Signal) {
		return false
	}
	waits.Buffer = b.Buffer
	if *chaosTime > time.Minute { // in the suite's short run, so many would crowd out the other episodes
		waits.Count *= 20
	}
	if !c.askOf(c.anyHolder(random), b, "DropBesideWaits", waits) {
		return false
	}
	c.requireReleased(b)
	return true
}

func (c *Child) DropBesideWaits(w Waits, complaint *string) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience/2)
	defer cancel()
	var waits []*rdma.Transfer
	for range w.Count {
		waits = append(waits, must(c.manager.StartWait(w.Signal, 1, patience)))
	}
	// Nothing says when a wait has reached its owner, but one that is answered at once follows most of them.
	time.Sleep(20 * time.Millisecond)
	_, err := c.manager.Wait(ctx, w.Signal, 0)
	err = errors.Join(err, c.manager.Drop(ctx, w.Buffer), c.manager.Drop(ctx, w.Signal))
	for _, wait := range waits {
		if ended := wait.Wait(ctx); err == nil && !errors.Is(ended, rdma.ErrDropped) {
			err = fmt.Errorf("a wait on a signal that was dropped ended with: %w", ended)
		}
	}
	return complain(complaint, err)
}

func (c *chaos) failHugely(random *rand.Rand) bool {
	b := c.create(c.anyOwner(random), 8, random)
	return b != nil && c.drop(c.anyHolder(random), b, patience) && c.askOf(c.anyHolder(random), b, "FailHugely", b.Buffer)
}

// FailHugely reads and writes a dropped buffer by turns, so that no two failures in a row are alike.
func (c *Child) FailHugely(dropped rdma.Buffer, complaint *string) error {
	const count = 1500
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	action, local := c.manager.NewAction(), make([]byte, 8*count+8)
	defer action.Release()
	for i := range count {
		must(0, errors.Join(action.Read(local[8*i:][:8], dropped), action.Write(dropped, local[8*count:])))
	}
	err := action.Run(ctx)
	switch batch, ok := errors.AsType[*rdma.TransferError](err); {
	case !ok || len(batch.Failures) != 2*count || !errors.Is(err, rdma.ErrDropped):
		*complaint = fmt.Sprintf("not every operation on a dropped buffer failed as such: %.200v", err)
	case len(err.Error()) > maxMessage || !strings.HasPrefix(err.Error(), batch.Failures[0].Err.Error()):
		*complaint = fmt.Sprintf("a message of %d bytes, which should be short and lead with its cause: %.200s", len(err.Error()), err)
	}
	return nil
}
