package wire

import (
	"fmt"
	"strings"
)

const (
	modelMagic = "MRDM"
	tableMagic = "MRDL"
)

// Limits on a model.
const (
	MaxRanks     = 1 << 16
	MaxKeys      = 1 << 20 // tensors of one rank
	MaxKeySize   = 4096
	MaxOutline   = 64 << 20
	MaxTableSize = 1 << 30
)

// Model is the handle of a whole model: one rank, or several that have been merged.
type Model struct{ Ranks []Rank }

// Rank is one owner's part of a model, as it was when its handle was made.
type Rank struct {
	Versions Handle // names the rank's gate
	Writable bool
	// Follows is set if the owner's tensors may be replaced, so that its table can change.
	Follows bool
	Table   Table
	Outline Outline
}

// Table is a rank's tensors. Its generation rises whenever they change, from one.
// Zero means that the generation is not known.
type Table struct {
	Generation int64
	Entries    []Entry
}

// Entry is a tensor by its key.
type Entry struct {
	Key string
	Tensor
}

// Outline is a JSON document of what a state has besides tensors: its containers and
// plain values. It is empty for a flat mapping of tensors. Its generation is as a Table's.
type Outline struct {
	Generation int64
	Text       string
}

// modelExtension marks the handle of a gate whose owner has the model service. It is not
// required, since such an owner has the gate service too.
const modelExtension = "\x00\x05model\x00\x00"

// AnnounceModelService marks a gate's handle.
func (h *Handle) AnnounceModelService() { h.extensions = modelExtension + h.extensions }

// HasModelService reports whether a gate's handle is so marked.
func (h *Handle) HasModelService() bool { return strings.HasPrefix(h.extensions, modelExtension) }

// Append encodes the model as a handle.
func (m *Model) Append(b []byte) []byte {
	return seal(b, modelMagic, func(e *encoder) {
		e.numbers(int64(len(m.Ranks)))
		for i := range m.Ranks {
			r := &m.Ranks[i]
			e.text(string(r.Versions.Append(nil)))
			e.flags(r.Writable, r.Follows)
			e.table(&r.Table)
			e.numbers(r.Outline.Generation)
			e.text(r.Outline.Text)
		}
	})
}

// ParseModel decodes a model's handle, and keeps no reference to b.
func ParseModel(b []byte) (m Model, err error) {
	err = unseal(b, modelMagic, func(d *decoder) {
		for left := d.count(MaxRanks); left > 0 && d.err == nil; left-- {
			var r Rank
			if err := r.Versions.Parse(d.bytes(d.count(maxHandleSize))); err != nil {
				d.fail(err)
			}
			d.flags(&r.Writable, &r.Follows)
			r.Table = d.table()
			r.Outline = Outline{d.number(), d.text(MaxOutline)}
			d.require(d.err == nil && r.Table.OwnedBy(r.Versions.Owner))
			m.Ranks = append(m.Ranks, r)
		}
		d.require(len(m.Ranks) > 0)
	})
	return m, err
}

// Append encodes the table by itself, as its owner sends it.
func (t *Table) Append(b []byte) []byte {
	return seal(b, tableMagic, func(e *encoder) { e.table(t) })
}

// ParseTable decodes what [Table.Append] wrote.
func ParseTable(b []byte) (t Table, err error) {
	if err := unseal(b, tableMagic, func(d *decoder) { t = d.table() }); err != nil {
		return Table{}, fmt.Errorf("%w: a malformed table", ErrProtocol)
	}
	return t, nil
}

// OwnedBy reports whether every buffer of the table is that owner's.
func (t *Table) OwnedBy(owner *Owner) bool {
	for i := range t.Entries {
		for j := range t.Entries[i].Shards {
			if t.Entries[i].Shards[j].Buffer.Owner.Instance != owner.Instance {
				return false
			}
		}
	}
	return true
}

func (e *encoder) table(t *Table) {
	e.numbers(t.Generation, int64(len(t.Entries)))
	for i := range t.Entries {
		e.text(t.Entries[i].Key)
		e.tensor(&t.Entries[i].Tensor)
	}
}

func (d *decoder) table() Table {
	t := Table{Generation: d.number()}
	for left := d.count(MaxKeys); left > 0 && d.err == nil; left-- {
		t.Entries = append(t.Entries, Entry{d.text(MaxKeySize), d.tensor()})
	}
	return t
}
