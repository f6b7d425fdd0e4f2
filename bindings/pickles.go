package bindings

import (
	"slices"

	"monarch_rdma/internal/wire"
)

// Version 1 of the pickles spells a tensor or a model out, around the handles of its
// buffers. These functions convert between that and today's handles.

type spelledTensor struct {
	Shape    []int64        `json:"shape"`
	DType    string         `json:"dtype"`
	ItemSize int64          `json:"itemsize"`
	Numpy    bool           `json:"numpy"`
	Shards   []spelledShard `json:"shards"`
	View     bool           `json:"view"`
}

type spelledShard struct {
	Buffer  []byte  `json:"buffer"`
	Origin  []int64 `json:"origin"`
	Shape   []int64 `json:"shape"`
	Offset  int64   `json:"offset"`
	Strides []int64 `json:"strides"`
}

func spell(t *wire.Tensor) spelledTensor {
	spelled := spelledTensor{t.Shape, t.DType, t.ItemSize, t.Numpy, nil, t.View}
	for _, s := range t.Shards {
		spelled.Shards = append(spelled.Shards, spelledShard{s.Buffer.Append(nil), s.Origin, s.Shape, s.Offset, s.Strides})
	}
	return spelled
}

// SpellTensor spells a tensor's handle out.
func SpellTensor(handle, handleSize int64) (string, error) {
	return document(func() (any, error) {
		t, err := wire.ParseTensor(memory(handle, handleSize))
		return spell(&t), err
	})
}

var errMalformed = invalid("the handle is damaged: its parts do not fit each other")

// AssembleTensor is the reverse of SpellTensor.
func AssembleTensor(text string) (string, error) {
	return document(func() (any, error) {
		spelled, err := parse[spelledTensor](text)
		if err != nil {
			return nil, err
		}
		t := wire.Tensor{Shape: spelled.Shape, DType: spelled.DType, ItemSize: spelled.ItemSize, Numpy: spelled.Numpy, View: spelled.View}
		for _, s := range spelled.Shards {
			one := wire.Shard{Origin: s.Origin, Shape: s.Shape, Offset: s.Offset, Strides: s.Strides}
			if err := one.Buffer.Parse(s.Buffer); err != nil {
				return nil, err
			}
			if one.Empty() { // which may have been spelled with no origin or strides
				one.Origin, one.Strides = make([]int64, len(s.Shape)), make([]int64, len(s.Shape))
			}
			t.Shards = append(t.Shards, one)
		}
		if !t.Valid() {
			return nil, errMalformed
		}
		return t.Append(nil), nil
	})
}

// SpellModel returns the versions of a model, and whether it is writable. It
// returns null for a model that has more than tensors or serves snapshots, which version 1 cannot hold.
func SpellModel(handle, handleSize int64) (string, error) {
	return document(func() (any, error) {
		m, err := wire.ParseModel(memory(handle, handleSize))
		if err != nil || slices.ContainsFunc(m.Ranks, func(r wire.Rank) bool { return r.Outline.Text != "" || r.Versions.HasSnapshots() }) {
			return nil, err
		}
		versions, writable := [][]byte{}, true
		for _, r := range m.Ranks {
			versions, writable = append(versions, r.Versions.Append(nil)), writable && r.Writable
		}
		return []any{versions, writable}, nil
	})
}

// AssembleModel takes a list of the handles of versions and a list of entries, and returns a model's handle.
func AssembleModel(versions, entries string, writable bool) (string, error) {
	return document(func() (any, error) {
		m, ranks, err := emptyRanks(versions, writable)
		if err != nil {
			return nil, err
		}
		all, err := parse[[]entry](entries)
		if err != nil {
			return nil, err
		}
		for _, e := range all {
			t, err := wire.ParseTensor(e.Handle)
			if err != nil {
				return nil, err
			}
			for _, s := range t.Shards {
				rank, ok := ranks[s.Buffer.Owner.Instance]
				if !ok {
					return nil, errMalformed
				}
				part, table := wire.Entry{Key: e.Key, Tensor: t}, &m.Ranks[rank].Table
				part.Shards = []wire.Shard{s}
				table.Entries = append(table.Entries, part)
			}
		}
		return m.Append(nil), nil
	})
}

// emptyRanks returns a model with no tensors, and the place of a rank of each owner's.
func emptyRanks(versions string, writable bool) (m wire.Model, ranks map[wire.Instance]int, err error) {
	handles, err := parse[[][]byte](versions)
	m.Ranks, ranks = make([]wire.Rank, len(handles)), map[wire.Instance]int{}
	for i := 0; i < len(handles) && err == nil; i++ {
		r := &m.Ranks[i]
		if err = r.Versions.Parse(handles[i]); err == nil {
			r.Writable, ranks[r.Versions.Owner.Instance] = writable, i
		}
	}
	return m, ranks, err
}
