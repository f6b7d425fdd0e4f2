// Package model joins the tables of a model's ranks into one, and plans the copies between
// that and a state in this process. It does no I/O.
package model

import (
	"fmt"
	"slices"
	"strings"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/wire"
)

// Merged is the tensors of all of a model's ranks. It is immutable.
type Merged struct {
	Keys  []string // in the order that they first appear
	byKey map[string]*Tensor
}

// Tensor is one key's shards, from every rank that has some.
type Tensor struct {
	wire.Tensor
	Sources []Source // for each shard
}

// Source names an entry in a rank's table.
type Source struct{ Rank, Entry int }

// Merge joins tables. It refuses keys on which the ranks contradict each other.
func Merge(tables []*wire.Table) (*Merged, error) {
	m := &Merged{byKey: map[string]*Tensor{}}
	var problems Problems
	contradicted := map[string]bool{}
	for rank, table := range tables {
		for i := range table.Entries {
			entry := &table.Entries[i]
			t := m.byKey[entry.Key]
			if t == nil {
				t = &Tensor{Tensor: entry.Tensor}
				t.Shards, t.View = nil, true
				m.Keys, m.byKey[entry.Key] = append(m.Keys, entry.Key), t
			} else if !sameKind(&t.Tensor, &entry.Tensor) {
				if !contradicted[entry.Key] {
					problems.Add(entry.Key, "the ranks have %s and %s", describe(&t.Tensor), describe(&entry.Tensor))
				}
				contradicted[entry.Key] = true
				continue
			}
			t.Shards, t.Placed = append(t.Shards, entry.Shards...), t.Placed && entry.Placed
			t.Aliased = t.Aliased || entry.Aliased
			for range entry.Shards {
				t.Sources = append(t.Sources, Source{rank, i})
			}
		}
	}
	for _, key := range m.Keys {
		if t := m.byKey[key]; len(t.Shards) > 1 && !contradicted[key] && shard.Overlap(t.Shards) {
			problems.Add(key, "the ranks' shards overlap without being the same")
		}
	}
	return m, problems.Err("cannot merge")
}

// Tensor returns the tensor with that key, or nil.
func (m *Merged) Tensor(key string) *Tensor { return m.byKey[key] }

// SameKinds reports whether two models have the same keys, each of the same shape and
// dtype, wherever those lie.
func (m *Merged) SameKinds(other *Merged) bool {
	return len(m.Keys) == len(other.Keys) && !slices.ContainsFunc(m.Keys, func(key string) bool {
		theirs := other.byKey[key]
		return theirs == nil || !sameKind(&m.byKey[key].Tensor, &theirs.Tensor)
	})
}

func sameKind(a, b *wire.Tensor) bool {
	return a.DType == b.DType && a.ItemSize == b.ItemSize && slices.Equal(a.Shape, b.Shape)
}

func describe(t *wire.Tensor) string {
	return wire.Printable(t.DType) + strings.ReplaceAll(fmt.Sprint(t.Shape), " ", ", ")
}

// Join returns the ranks of several models as one, each of them once.
func Join(parts []*wire.Model) (joined wire.Model, err error) {
	type name struct {
		owner wire.Instance
		gate  wire.BufferID
	}
	seen := map[name]bool{}
	for _, part := range parts {
		for _, rank := range part.Ranks {
			if n := (name{rank.Versions.Owner.Instance, rank.Versions.ID}); !seen[n] {
				seen[n], joined.Ranks = true, append(joined.Ranks, rank)
			}
		}
	}
	if len(joined.Ranks) == 0 || len(joined.Ranks) > wire.MaxRanks {
		return joined, fault.Errorf(fault.Invalid, "cannot merge %d ranks: a model has from 1 to %d", len(joined.Ranks), wire.MaxRanks)
	}
	return joined, nil
}

// Tables returns those of a model's ranks.
func Tables(m *wire.Model) []*wire.Table {
	tables := make([]*wire.Table, len(m.Ranks))
	for i := range m.Ranks {
		tables[i] = &m.Ranks[i].Table
	}
	return tables
}
