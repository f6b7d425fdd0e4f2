package bindings

import (
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// array is a local tensor, as _local/strided.py describes it.
type array struct {
	Key                    string
	Address, Size, Backing int64
	DType                  string
	ItemSize, Offset       int64
	Shape, Strides         []int64
	Whole, Origin          []int64
	Numpy                  bool
}

func (a *array) array() rdma.Array {
	return rdma.Array{
		Data: memory(a.Address, a.Size), DType: a.DType, Whole: a.Whole, Origin: a.Origin, Backing: backingOf(a.Backing),
		Layout: rdma.Layout{Offset: a.Offset, ItemSize: a.ItemSize, Shape: a.Shape, Strides: a.Strides},
	}
}

// parseArrays takes a list of arrays, or null.
func parseArrays(text string) ([]rdma.Named[rdma.Array], error) {
	all, err := parse[[]array](text)
	if all == nil {
		return nil, err
	}
	named := make([]rdma.Named[rdma.Array], len(all))
	for i := range all {
		named[i] = rdma.Named[rdma.Array]{Key: all[i].Key, Value: all[i].array()}
	}
	return named, err
}

// layouts is those that have been parsed, since a program uses few and JSON is slow. The GIL guards it.
var layouts = map[string]array{}

const maxLayouts = 1024

// parseLayout returns an array with no memory, whose slices are shared.
func parseLayout(text string) (array, error) {
	if a, ok := layouts[text]; ok {
		return a, nil
	}
	a, err := parse[array](text)
	if len(layouts) == maxLayouts {
		clear(layouts)
	}
	if err == nil {
		layouts[text] = a
	}
	return a, err
}

// ExposeTensor is [Expose] for an array, whose layout lies within that memory.
func ExposeTensor(address, size, ordinal int64, readOnly, immutable bool, layout string) (string, error) {
	return document(func() (any, error) {
		local, err := parseLayout(layout)
		if err != nil {
			return nil, err
		}
		local.Address, local.Size = address, size
		handle, err := bytesOf(manager.ExposeTensor(local.array(), exposeOptions(ordinal, readOnly, immutable)...))
		if err != nil {
			return nil, err
		}
		t, err := wire.ParseTensor(handle)
		if err != nil {
			return nil, err
		}
		t.Numpy = local.Numpy // which means nothing to a Go program
		return [2]any{t.Shards[0].Buffer.ID, t.Append(nil)}, nil
	})
}

// kindOfTensor is what a TensorBuffer says of itself.
func kindOfTensor(t *wire.Tensor) []any { return []any{t.Shape, t.DType, t.ItemSize, t.Numpy} }

// DescribeTensor checks a handle, and returns its shape, dtype, item size, and whether it is numpy's.
func DescribeTensor(handle, handleSize int64) (string, error) {
	return document(func() (any, error) {
		if _, err := rdma.ParseTensor(memory(handle, handleSize)); err != nil {
			return nil, err
		}
		t, err := wire.ParseTensor(memory(handle, handleSize))
		return kindOfTensor(&t), err
	})
}

// ViewTensor returns the handle of a view. Each pick is the fields of a [shard.Pick], as four 64-bit numbers.
func ViewTensor(handle, handleSize, picks, picksSize int64) (string, error) {
	return document(func() (any, error) {
		t, err := wire.ParseTensor(memory(handle, handleSize))
		if err != nil {
			return nil, err
		}
		rows := slice[[4]int64](picks, picksSize/32)
		all := make([]shard.Pick, len(rows))
		for i, row := range rows {
			all[i] = shard.Pick{Start: row[0], Step: row[1], Count: row[2], Kind: shard.PickKind(row[3])}
		}
		view, err := shard.View(&t, all)
		if err != nil {
			return nil, err
		}
		return view.Append(nil), nil
	})
}
