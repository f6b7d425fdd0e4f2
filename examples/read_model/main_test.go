package main

import (
	"context"
	"encoding/binary"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

// serve makes a model of two ranks at version 7, and returns the file that has its handle.
// Each rank has two of the four rows of every tensor, whose key is its dtype.
func serve(t *testing.T) string {
	manager, err := rdma.NewManager(rdma.Settings{Host: "127.0.0.1", Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, manager.Close(context.Background())) })
	var ranks []rdma.Model
	for rank := range int64(2) {
		var tensors []rdma.Named[rdma.Tensor]
		for dtype, values := range map[string]any{
			"float32":   []float32{0, 1, 2.5, -3, 4, 1e-7, 6, 7},
			"float64":   []float64{0, 1, 2.5, -3, 4, 1e-7, 6, 7},
			"bfloat16":  []uint16{0, 0, 0x4020, 0xc040, 0x4080, 0x3f00, 0, 0},
			"int32":     []int32{0, 1, 2, -3, 4, 5, 6, 7},
			"int64":     []int64{0, 1, 2, -3, 4, 1 << 40, 6, 7},
			"uint8":     []uint8{0, 1, 2, 255, 4, 5, 6, 7},
			"complex64": make([]complex64, 8),
		} {
			whole, err := binary.Append(nil, binary.NativeEndian, values)
			require.NoError(t, err)
			half := int64(len(whole) / 2)
			shard := rdma.NewArray(whole[rank*half:][:half], dtype, half/4, 2, 2)
			shard.Whole, shard.Origin = []int64{4, 2}, []int64{2 * rank, 0}
			tensor, err := manager.ExposeTensor(shard)
			require.NoError(t, err)
			tensors = append(tensors, rdma.Named[rdma.Tensor]{Key: dtype, Value: tensor})
		}
		owner, err := manager.ExposeModel(tensors, rdma.ModelOptions{Version: 7})
		require.NoError(t, err)
		ranks = append(ranks, owner.Model())
	}
	model, err := rdma.MergeModels(ranks...)
	require.NoError(t, err)
	handle, err := model.MarshalBinary()
	require.NoError(t, err)
	file := filepath.Join(t.TempDir(), "handle")
	require.NoError(t, os.WriteFile(file, handle, 0o600))
	return file
}

func TestRowsArePrintedFromWhicheverRanksHoldThem(t *testing.T) {
	file := serve(t)
	for args, want := range map[string]string{
		"float32 1 3":  "2.5 -3\n4 1e-07\n",
		"float64 1 3":  "2.5 -3\n4 1e-07\n",
		"bfloat16 1 3": "2.5 -3\n4 0.5\n",
		"int32 0 2":    "0 1\n2 -3\n",
		"int64 1 4":    "2 -3\n4 1099511627776\n6 7\n",
		"uint8 1 2":    "2 255\n",
		"uint8 2 2":    "",
	} {
		var out strings.Builder
		require.NoError(t, run(t.Context(), append([]string{file}, strings.Fields(args)...), &out), args)
		assert.Equal(t, "version 7\n"+want, out.String(), args)
	}
}

func TestMistakesAreNamed(t *testing.T) {
	file := serve(t)
	for want, args := range map[string][]string{
		"usage":                     {file},
		"no such file":              {file + ".missing", "uint8", "0", "1"},
		"not a monarch_rdma handle": {"main.go", "uint8", "0", "1"},
		`no tensor "bias"`:          {file, "bias", "0", "1"},
		`"one": invalid syntax`:     {file, "uint8", "0", "one"},
		"out of range":              {file, "uint8", "3", "5"},
		`cannot print "complex64"`:  {file, "complex64", "0", "1"},
	} {
		var out strings.Builder
		assert.ErrorContains(t, run(t.Context(), args, &out), want)
		assert.Empty(t, out.String())
	}
}
