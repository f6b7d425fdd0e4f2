package rdma_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// Weights describes the models of these tests. Their bytes all follow from one seed.
//
// Key "w" is a matrix whose rows are dealt out unevenly, "seed" is on every rank and holds
// the seed, and the first rank has as many more keys as Extra says.
type Weights struct{ Ranks, Rows, Columns, Extra int }

// rowsOf returns a rank's rows, as torch.chunk deals them. A late rank may have none.
func (w Weights) rowsOf(rank int) (from, to int) {
	each := (w.Rows + w.Ranks - 1) / w.Ranks
	return min(rank*each, w.Rows), min((rank+1)*each, w.Rows)
}

type state = []rdma.Named[rdma.Array]

func bytesArray(key string, data []byte, shape ...int64) rdma.Named[rdma.Array] {
	return rdma.Named[rdma.Array]{Key: key, Value: rdma.NewArray(data, "uint8", 1, shape...)}
}

// whole returns all the tensors that a seed gives.
func (w Weights) whole(seed uint64) state {
	all := state{
		bytesArray("w", pattern(w.Rows*w.Columns, seed), int64(w.Rows), int64(w.Columns)),
		bytesArray("seed", binary.LittleEndian.AppendUint64(nil, seed), 8),
	}
	for i := range uint64(w.Extra) {
		all = append(all, bytesArray(fmt.Sprint("extra.", i), binary.LittleEndian.AppendUint64(nil, seed<<32+i), 8))
	}
	return all
}

// part returns one rank's.
func (w Weights) part(rank int, seed uint64) state {
	all := w.whole(seed)
	from, to := w.rowsOf(rank)
	rows := &all[0].Value
	rows.Whole, rows.Origin = slices.Clone(rows.Layout.Shape), []int64{int64(from), 0}
	rows.Data, rows.Layout.Shape[0] = rows.Data[from*w.Columns:to*w.Columns], int64(to-from)
	if rank > 0 {
		return all[:2]
	}
	return all
}

// seedOf returns the seed of a whole model, or an error if its bytes are not all from one.
func (w Weights) seedOf(got state) (uint64, error) {
	seed := binary.LittleEndian.Uint64(got[1].Value.Data)
	for i, want := range w.whole(seed) {
		if !bytes.Equal(want.Value.Data, got[i].Value.Data) {
			return seed, fmt.Errorf("MIXED WEIGHTS: %s is not from seed %d", want.Key, seed)
		}
	}
	return seed, nil
}

// RankSpec is one rank of a model, which starts with seed 0.
type RankSpec struct {
	Weights
	Rank        int
	Options     rdma.ModelOptions
	Shared, GPU bool
}

// servedRank is a RankSpec in the child. The test calls it from one goroutine at a time.
type servedRank struct {
	mu sync.Mutex
	RankSpec
	owner   *rdma.ModelOwner
	memory  []placed
	updates []*rdma.Update // asked for, and not ended
}

var servedRanks sync.Map // by the id of their versions

func lockRank(id uint64) *servedRank {
	found, _ := servedRanks.Load(id)
	r := found.(*servedRank)
	r.mu.Lock()
	return r
}

// placeUnwatched is place outside the view of the race detector, which cannot follow a gate through sockets.
func placeUnwatched(contents []byte, shared, onGPU bool) placed {
	if shared || onGPU {
		return place(contents, shared, onGPU)
	}
	g := newGuarded(contents)
	mapped := must(unix.Mmap(-1, 0, len(g), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	copy(mapped, g)
	return placed{guarded: mapped, free: func() { _ = unix.Munmap(mapped) }}
}

func (p placed) store(contents []byte) {
	if p.device == nil || len(contents) == 0 {
		copy(p.inner(), contents)
	} else {
		must(0, p.device.Copy(p.inner(), contents))
	}
}

// exposeTensorOn is exposeOn for a tensor.
func exposeTensorOn(route string, m *rdma.Manager, a rdma.Array, options ...rdma.ExposeOption) rdma.Tensor {
	tensor := must(wire.ParseTensor(must(must(m.ExposeTensor(a, options...)).MarshalBinary())))
	tensor.Shards[0].Buffer.Offers &^= map[string]wire.Routes{"relay": wire.Memory | wire.Mapped, "mapped": wire.Memory}[route]
	return must(rdma.ParseTensor(tensor.Append(nil)))
}

// allocate puts the rank's tensors in new memory, which is freed when they are dropped.
func (r *servedRank) allocate(m *rdma.Manager, seed uint64) (tensors []rdma.Named[rdma.Tensor]) {
	route := os.Getenv(childVariable)
	r.memory = nil
	for _, a := range r.part(r.Rank, seed) {
		g := placeUnwatched(a.Value.Data, r.Shared || route == "mapped", r.GPU)
		a.Value.Data, r.memory = g.inner(), append(r.memory, g)
		tensor := exposeTensorOn(route, m, a.Value, rdma.OnGPU(g.gpu), rdma.OnRelease(func(uint64) { g.free() }))
		tensors = append(tensors, rdma.Named[rdma.Tensor]{Key: a.Key, Value: tensor})
	}
	return tensors
}

func (c *Child) NewRank(spec RankSpec, handle *rdma.Model) (err error) {
	r := &servedRank{RankSpec: spec}
	if r.owner, err = c.manager.ExposeModel(r.allocate(c.manager, 0), spec.Options); err == nil {
		*handle = r.owner.Model()
		servedRanks.Store(handle.Buffers()[0].ID(), r)
	}
	return err
}

// Training is an update of a rank. AskToUpdate, BeginUpdate and EndUpdate each take their part of it.
type Training struct {
	Rank       uint64
	Version    int64         // the trainer's own number, unless zero
	EvictAfter time.Duration // zero for never
	Seed       uint64
	Fails      bool
	Moves      bool // to new memory
	Extra      int  // keys from then on, if it moves
	Outline    string
}

// AskToUpdate queues at the gate, and says whether it was let in at once.
func (c *Child) AskToUpdate(t Training, atOnce *bool) (err error) {
	r := lockRank(t.Rank)
	defer r.mu.Unlock()
	var update *rdma.Update
	if t.EvictAfter == 0 {
		t.EvictAfter = rdma.NoTimeout
	}
	if t.Version != 0 {
		update, err = r.owner.StartUpdateTo(t.Version, t.EvictAfter)
	} else {
		update, err = r.owner.StartUpdate(t.EvictAfter)
	}
	if err == nil {
		r.updates, *atOnce = append(r.updates, update), update.Ready.Ended()
	}
	return err
}

// BeginUpdate waits for the oldest update to be let in, and then poisons the tensors.
func (c *Child) BeginUpdate(t Training, complaint *string) error {
	r := lockRank(t.Rank)
	defer r.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if err := r.updates[0].Ready.Wait(ctx); err != nil {
		r.end(false)
		return complain(complaint, err)
	}
	r.updates[0].Begin()
	for _, g := range r.memory {
		g.store(bytes.Repeat([]byte{poison}, len(g.inner())))
	}
	return nil
}

func (r *servedRank) end(complete bool) {
	r.updates[0].End(complete)
	r.updates = r.updates[1:]
}

func (c *Child) EndUpdate(t Training, _ *bool) (err error) {
	r := lockRank(t.Rank)
	defer r.mu.Unlock()
	defer r.end(!t.Fails)
	switch {
	case t.Moves:
		r.Extra = t.Extra
		err = r.owner.SetTensors(r.allocate(c.manager, t.Seed))
	case !t.Fails:
		for i, a := range r.part(r.Rank, t.Seed) {
			r.memory[i].store(a.Value.Data)
		}
	}
	return errors.Join(err, r.owner.SetOutline(t.Outline))
}

// RankHolds says whether all the rank's bytes are those of t.Seed.
func (c *Child) RankHolds(t Training, holds *bool) error {
	r := lockRank(t.Rank)
	defer r.mu.Unlock()
	*holds = true
	for i, a := range r.part(r.Rank, t.Seed) {
		g := r.memory[i].load()
		if *holds = *holds && bytes.Equal(g.inner(), a.Value.Data); !g.intact() {
			return errors.New("bytes outside a tensor have changed")
		}
	}
	return nil
}

func (c *Child) CountBuffers(_ bool, count *int) error {
	*count = c.manager.Stats().Buffers
	return nil
}

// ModelMove is a read of a whole model, or a write of it from a seed.
type ModelMove struct {
	Weights
	Model   rdma.Model
	Writes  bool
	Seed    uint64
	Timeout time.Duration
	Cancels bool // as a Step's
}

// Moved is how a ModelMove ended. Its Value is the version.
type Moved struct {
	Outcome
	Seed uint64
}

// prepare returns what makes the move. That fails only if a read succeeds with mixed weights.
func (m ModelMove) prepare(manager *rdma.Manager) (move func() (Moved, error), release func()) {
	session, local := must(manager.OpenModel(m.Model)), m.whole(m.Seed)
	newPlan := session.PlanRead
	if m.Writes {
		newPlan = session.PlanWrite
	}
	plan := must(newPlan(local, rdma.PlanOptions{}))
	return func() (moved Moved, _ error) {
		ctx, cancel := giveUpAfter(m.Timeout, m.Cancels)
		defer cancel()
		version, err := plan.Run(ctx)
		if moved.Outcome = outcomeOf(err); err != nil {
			return moved, nil
		}
		moved.Value, moved.Seed = version, m.Seed
		if !m.Writes {
			moved.Seed, err = m.seedOf(local)
		}
		return moved, err
	}, plan.Release
}

func (c *Child) MoveModel(m ModelMove, moved *Moved) (err error) {
	move, release := m.prepare(c.manager)
	defer release()
	*moved, err = move()
	return err
}

// MoveModelUntilLate repeats a move until it takes longer than its timeout.
func (c *Child) MoveModelUntilLate(m ModelMove, last *Moved) (err error) {
	move, release := m.prepare(c.manager)
	defer release()
	for end := time.Now().Add(patience); time.Now().Before(end); {
		start := time.Now()
		if *last, err = move(); err != nil || time.Since(start) > m.Timeout {
			break
		}
	}
	return err
}

// Ambush is a process that is about to write a seed to a rank.
type Ambush struct {
	Rank, Seed uint64
	Writer     int // its pid
	Limit      time.Duration
}

// FreezeWriter stops the writer once its first bytes have landed, or the limit has passed.
func (c *Child) FreezeWriter(a Ambush, _ *bool) error {
	r := lockRank(a.Rank)
	defer r.mu.Unlock()
	w, want := r.memory[0], pattern(8, a.Seed)
	w.guarded = w.guarded[:len(guard)+len(want)+len(guard)]
	for end := time.Now().Add(a.Limit); !bytes.Equal(w.load().inner(), want) && time.Now().Before(end); {
		time.Sleep(50 * time.Microsecond)
	}
	return unix.Kill(a.Writer, unix.SIGSTOP)
}
