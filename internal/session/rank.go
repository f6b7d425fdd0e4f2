// Package session is the model service: an owner's ranks, and a holder's reads and writes
// of them. It joins the pure logic of packages gate and model to streams and transfers.
package session

import (
	"cmp"
	"reflect"
	"slices"
	"sync"

	"github.com/zeebo/xxh3"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/model"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/stage"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/wire"
)

// Rank is an owner's part of a model: a gate, and the tensors behind it.
type Rank struct {
	Gate *gate.Gate
	// Snapshots is nil unless copies are served in place of the tensors. The rank then has no table of its own.
	Snapshots *Snapshots

	regions  *region.Table
	versions *region.Region

	mu       sync.Mutex
	table    wire.Table
	encoded  string // the table, once a holder has asked for it
	outline  wire.Outline
	buffers  map[wire.BufferID]*region.Region // of the table
	retired  []*region.Region                 // dropped, and perhaps not yet released
	dropped  bool
	hashes   map[int64]uint64 // by entry
	hashedAt wire.Stamp
}

// OpenToWriters reports whether holders may update the rank.
func (r *Rank) OpenToWriters() bool { return r.versions.Access&wire.Droppable != 0 }

// Documents returns the rank's table and outline.
func (r *Rank) Documents() (wire.Table, wire.Outline) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.table, r.outline
}

func (r *Rank) liveOutline() wire.Outline {
	_, outline := r.Documents()
	return outline
}

// SetTable replaces the rank's tensors, whose buffers have to be this process's. The rank
// drops each buffer once no entry has it, or the rank is dropped itself. The caller is inside
// the gate as its writer, unless the rank's handle does not exist yet. The rank keeps
// entries. If they are the same as before, so is the generation.
func (r *Rank) SetTable(entries []wire.Entry) error {
	buffers, err := r.buffersOf(entries)
	if err != nil {
		return err
	}
	markAliases(entries, buffers)
	r.mu.Lock()
	old := r.buffers
	if r.dropped {
		old, err = buffers, wire.Unknown.Err()
		buffers = nil
	} else if r.table.Generation == 0 || !reflect.DeepEqual(entries, r.table.Entries) {
		r.table, r.encoded, r.buffers, r.hashes = wire.Table{Generation: r.table.Generation + 1, Entries: entries}, "", buffers, nil
	}
	r.mu.Unlock()
	var unused []*region.Region
	for id, buffer := range old {
		if buffers[id] == nil {
			unused = append(unused, buffer)
		}
	}
	r.retire(unused)
	return err
}

const cannotExpose = "cannot expose the model"

func checkCount(tensors int) error {
	if tensors > wire.MaxKeys {
		return fault.Errorf(fault.Invalid, "a model can have %d tensors in one process, not %d", wire.MaxKeys, tensors)
	}
	return nil
}

// checkKey reports whether a key can join those that have been seen, and adds it to them.
func checkKey(key string, seen map[string]bool, problems *model.Problems) (ok bool) {
	switch {
	case len(key) > wire.MaxKeySize:
		problems.Add(key, "a key can have %d bytes, not %d", wire.MaxKeySize, len(key))
	case seen[key]:
		problems.Add(key, "is there twice")
	default:
		seen[key], ok = true, true
	}
	return ok
}

func (r *Rank) buffersOf(entries []wire.Entry) (map[wire.BufferID]*region.Region, error) {
	if err := checkCount(len(entries)); err != nil {
		return nil, err
	}
	buffers, keys := map[wire.BufferID]*region.Region{}, map[string]bool{}
	var problems model.Problems
	for i := range entries {
		e := &entries[i]
		switch {
		case !checkKey(e.Key, keys, &problems):
		case len(e.Shards) != 1:
			problems.Add(e.Key, "is not one tensor of this process")
		default:
			want := &e.Shards[0].Buffer
			if buffer := r.regions.Find(want.ID); buffer != nil && buffer.Key.Equal(&want.Key) {
				buffers[want.ID] = buffer
			} else {
				problems.Add(e.Key, "has been dropped, or is another process's")
			}
		}
	}
	return buffers, problems.Err(cannotExpose)
}

// SetOutline replaces the outline, as SetTable does the tensors.
func (r *Rank) SetOutline(text string) error {
	if len(text) > wire.MaxOutline {
		return fault.Errorf(fault.Invalid, "a model's plain values can take %d MiB, not %d", wire.MaxOutline>>20, len(text)>>20)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if text != r.outline.Text || r.outline.Generation == 0 {
		r.outline = wire.Outline{Generation: r.outline.Generation + 1, Text: text}
	}
	return nil
}

// retire drops some buffers, and returns all that the rank has dropped and that are still in use.
func (r *Rank) retire(buffers []*region.Region) []*region.Region {
	r.regions.DropAll(buffers)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.retired = slices.DeleteFunc(append(r.retired, buffers...), func(buffer *region.Region) bool {
		select {
		case <-buffer.Released():
			return true
		default:
			return false
		}
	})
	return slices.Clone(r.retired)
}

// drop drops every tensor, once the gate has closed. It returns the buffers that are still in use.
func (r *Rank) drop() []*region.Region {
	r.mu.Lock()
	var all []*region.Region
	for _, buffer := range r.buffers {
		all = append(all, buffer)
	}
	r.dropped, r.buffers = true, nil
	r.mu.Unlock()
	return r.retire(all)
}

// look answers a holder that takes no place.
func (r *Rank) look() (wire.Status, []byte) {
	if r.Snapshots != nil {
		return r.describe(r.Snapshots.state())
	}
	return r.describe(r.Gate.State())
}

// describe adds the generations of the rank's documents to the state of its gate. A snapshot's has them already.
func (r *Rank) describe(state wire.GateState) (wire.Status, []byte) {
	if r.Snapshots == nil {
		table, outline := r.Documents()
		state.Table, state.Outline = table.Generation, outline.Generation
	}
	return wire.OK, state.Append(nil)
}

// document returns the table or outline that a holder asks for, unless that has been replaced.
func (r *Rank) document(f *wire.Fetch) (text string, ok bool) {
	if r.Snapshots != nil {
		return r.Snapshots.document(f)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if f.Outline {
		return r.outline.Text, r.outline.Generation == f.Generation
	}
	if r.encoded == "" {
		r.encoded = string(r.table.Append(nil))
	}
	return r.encoded, r.table.Generation == f.Generation
}

// page answers a [wire.Fetch].
func (r *Rank) page(f *wire.Fetch) []byte {
	document, ok := r.document(f)
	size := int64(len(document))
	if !ok || f.Offset < 0 || f.Offset > size {
		return nil
	}
	return (&wire.Page{Size: size, Text: []byte(document[f.Offset:min(f.Offset+wire.PageSize, size)])}).Append(nil)
}

// hash returns that of an entry's elements, in the order of their indexes. The caller is
// inside the gate, at that stamp.
func (r *Rank) hash(entry int64, at wire.Stamp) (uint64, wire.Status) {
	r.mu.Lock()
	if r.hashes == nil || r.hashedAt != at {
		r.hashes, r.hashedAt = map[int64]uint64{}, at
	}
	hashes, entries := r.hashes, r.table.Entries
	sum, known := hashes[entry]
	r.mu.Unlock()
	if known {
		return sum, wire.OK
	}
	sum, status := r.hashIn(entries, entry, nil)
	if status == wire.OK {
		r.mu.Lock()
		defer r.mu.Unlock()
		hashes[entry] = sum
	}
	return sum, status
}

// hashIn computes an entry's hash: in its own buffer, or in a snapshot unless that is nil.
func (r *Rank) hashIn(entries []wire.Entry, entry int64, snapshot *wire.Range) (uint64, wire.Status) {
	if entry < 0 || entry >= int64(len(entries)) {
		return 0, wire.BadRequest
	}
	t := &entries[entry]
	s := &t.Shards[0]
	buffer, status := r.regions.Acquire(cmp.Or(snapshot, &s.Buffer.Range), wire.Read, 0)
	if buffer == nil {
		return 0, status
	}
	defer buffer.Release()
	hasher, view := xxh3.New(), stride.View{Offset: int64(s.Buffer.Offset) + s.Offset, Strides: s.Strides}
	if !s.Empty() && stage.Scan(buffer, s.Shape, t.ItemSize, view, hasher) != nil {
		return 0, wire.BadMemory
	}
	return hasher.Sum64(), wire.OK
}
