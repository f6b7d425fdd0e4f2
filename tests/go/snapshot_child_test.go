package rdma_test

import (
	"context"
	"time"

	"monarch_rdma/pkg/rdma"
)

// SnapshotSpec is a rank that serves that many copies.
type SnapshotSpec struct {
	RankSpec
	Copies int
}

// placeOriginals puts the rank's tensors in new memory.
func (r *servedRank) placeOriginals(seed uint64) (originals []rdma.Original) {
	r.memory = nil
	for _, a := range r.part(r.Rank, seed) {
		g := placeUnwatched(a.Value.Data, false, r.GPU)
		if a.Value.Data, r.memory = g.inner(), append(r.memory, g); r.GPU {
			a.Value.Backing = g.gpu.NewBacking(g.guarded)
		}
		originals = append(originals, rdma.Original{Key: a.Key, Array: a.Value})
	}
	return originals
}

func (c *Child) NewSnapshotRank(spec SnapshotSpec, handle *rdma.Model) (err error) {
	r := &servedRank{RankSpec: spec.RankSpec}
	if r.owner, err = c.manager.ExposeSnapshots(context.Background(), r.placeOriginals(0), spec.Copies, spec.Options); err == nil {
		*handle = r.owner.Model()
		servedRanks.Store(handle.Buffers()[0].ID(), r)
	}
	return err
}

// MoveOriginals, during an update, frees the rank's tensors for new ones with t.Extra keys.
func (c *Child) MoveOriginals(t Training, _ *bool) error {
	r := lockRank(t.Rank)
	defer r.mu.Unlock()
	for _, g := range r.memory {
		g.free()
	}
	r.Extra = t.Extra
	return r.owner.SetOriginals(r.placeOriginals(poison))
}

// Burst is the updates of a rank from one version to another, each with its version as its seed.
type Burst struct {
	Rank        uint64
	First, Last int64
}

// TrainFlatOut runs them back to back.
func (c *Child) TrainFlatOut(b Burst, _ *bool) (err error) {
	r := lockRank(b.Rank)
	defer r.mu.Unlock()
	for version := b.First; version <= b.Last && err == nil; version++ {
		err = r.stepTo(version)
	}
	return err
}

func (r *servedRank) stepTo(version int64) error {
	update := must(r.owner.StartUpdateTo(version, rdma.NoTimeout))
	defer update.End(false)
	if err := update.Ready.Wait(context.Background()); err != nil {
		return err
	}
	update.Begin()
	for i, a := range r.part(r.Rank, uint64(version)) {
		r.memory[i].store(a.Value.Data)
	}
	return update.Commit(context.Background())
}

func (c *Child) DropModel(m rdma.Model, _ *bool) error {
	return c.manager.Drop(context.Background(), m.Buffers()[0])
}

// ReadUntilSeed repeats a read until it fails, or gives m.Seed.
func (c *Child) ReadUntilSeed(m ModelMove, last *Moved) (err error) {
	want := m.Seed
	m.Seed = poison
	read, release := m.prepare(c.manager)
	defer release()
	for end := time.Now().Add(patience); time.Now().Before(end); {
		if *last, err = read(); err != nil || last.Seed == want || last.Message != "" {
			break
		}
	}
	return err
}
