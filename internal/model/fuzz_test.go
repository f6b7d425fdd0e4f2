package model

import (
	"encoding/binary"
	"hash/crc32"
	"testing"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/wire"
)

// FuzzMergeAndPlan takes any handle that parses, and plans to move all of it. No copy may leave its memory, on either side.
func FuzzMergeAndPlan(f *testing.F) {
	matrix := func(key string, row, column int64) Local {
		l := vector(key, 3, 0)
		l.Layout.Shape, l.Layout.Strides = []int64{2, 3}, []int64{1, 2}
		l.Whole, l.Origin = []int64{2, 6}, []int64{row, column}
		return l
	}
	var seed wire.Model
	for _, table := range tablesOf(f,
		[]Local{vector("a", 1, 2).partOf(5, 0), vector("b", 2, 4), matrix("c", 0, 0), vector("d", 4, 0).partOf(1, 0)},
		[]Local{vector("a", 1, 3).partOf(5, 2), vector("b", 2, 4), matrix("c", 0, 3), vector("d", 4, 1).partOf(1, 0)},
	) {
		seed.Ranks = append(seed.Ranks, wire.Rank{Versions: table.Entries[0].Shards[0].Buffer, Table: *table})
	}
	whole := seed.Append(nil)
	_, err := wire.ParseModel(whole)
	require.NoError(f, err)
	f.Add(whole[:len(whole)-crc32.Size])

	f.Fuzz(func(t *testing.T, body []byte) {
		sum := crc32.Checksum(body, crc32.MakeTable(crc32.Castagnoli))
		handle, err := wire.ParseModel(binary.LittleEndian.AppendUint32(body[:len(body):len(body)], sum))
		if err != nil {
			return
		}
		m, err := Merge(Tables(&handle))
		if err != nil {
			return
		}
		for _, key := range m.Keys {
			tensor := m.Tensor(key)
			layout := shard.Layout{ItemSize: tensor.ItemSize, Shape: tensor.Shape, Strides: stride.Dense(tensor.Shape, tensor.ItemSize).Strides}
			for _, kind := range []wire.Kind{wire.Read, wire.Write} {
				p, err := m.Plan(&Request{Kind: kind, Locals: []Local{{Key: key, Local: shard.Local{DType: tensor.DType, Layout: layout}}}}, nil)
				if err != nil {
					continue
				}
				moved := int64(0)
				for _, c := range p.Moves[0].Copies {
					requireWithin(t, c.Local, shard.Elements(tensor.Shape)*tensor.ItemSize)
					requireWithin(t, c.Remote, int64(c.Buffer.Size))
					moved += shard.Elements(c.Local.Shape)
				}
				if kind == wire.Read {
					require.Equal(t, shard.Elements(tensor.Shape), moved)
				}
			}
		}
	})
}

func requireWithin(t *testing.T, l shard.Layout, size int64) {
	if shard.Elements(l.Shape) > 0 {
		view := stride.View{Offset: l.Offset, Strides: l.Strides}
		low, high, ok := view.Bounds(l.Shape, l.ItemSize)
		require.True(t, ok && low >= 0 && high <= size, "%+v leaves its %d bytes", l, size)
	}
}
