package rdma_test

import (
	"bytes"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monarch_rdma/internal/cast"
	"monarch_rdma/internal/elements"
	"monarch_rdma/internal/transport"
)

// Copies on the host are tested beside their package, and here they are the reference for those on a GPU.

// matrixLayouts give a matrix's first element and its strides, in elements.
var matrixLayouts = map[string]func(rows, columns int64) (offset, row, column int64){
	"dense":      func(_, columns int64) (int64, int64, int64) { return 1, columns, 1 },
	"padded":     func(_, columns int64) (int64, int64, int64) { return 0, columns + 1, 1 },
	"transposed": func(rows, _ int64) (int64, int64, int64) { return 0, 1, rows },
	"reversed":   func(rows, columns int64) (int64, int64, int64) { return rows*columns - 1, -columns, -1 },
	"repeated":   func(_, _ int64) (int64, int64, int64) { return 0, 0, 1 },
}

type matrixSide struct {
	Layout string
	Type   cast.Type
	GPU    bool
}

// view returns the side where it belongs, and its twin on the host.
func (s matrixSide) view(t *testing.T, shape []int64, seed uint64) (memory placed, view, twin elements.View) {
	size := s.Type.Size()
	offset, row, column := matrixLayouts[s.Layout](shape[0], shape[1])
	twin = elements.View{
		Memory: pattern(int(size*shape[0]*(shape[1]+1)), seed),
		Offset: size * offset, Strides: []int64{size * row, size * column}, ItemSize: size, Type: s.Type,
	}
	memory, view = place(twin.Memory, false, s.GPU), twin
	t.Cleanup(memory.free)
	view.Memory, view.GPU = memory.inner(), memory.device
	return memory, view, twin
}

// matrixJob returns a job, and a check that it has been done.
func matrixJob(t *testing.T, shape []int64, to, from matrixSide, seed uint64) (job elements.Job, check func()) {
	dst, toView, toTwin := to.view(t, shape, 2*seed)
	_, fromView, fromTwin := from.view(t, shape, 2*seed+1)
	require.NoError(t, (&elements.Job{Shape: shape, To: toTwin, From: fromTwin}).Copy())
	return elements.Job{Shape: shape, To: toView, From: fromView}, func() {
		assert.True(t, bytes.Equal(newGuarded(toTwin.Memory), dst.load()), "%v from %+v to %+v", shape, from, to)
	}
}

var gpuDirections = []struct{ to, from bool }{{true, false}, {false, true}, {true, true}}

func TestGPUElementsAreCopiedAndCastInAnyLayout(t *testing.T) {
	needGPU(t)
	var jobs []elements.Job
	var checks []func()
	add := func(shape []int64, to, from matrixSide) {
		job, check := matrixJob(t, shape, to, from, uint64(len(jobs)))
		jobs, checks = append(jobs, job), append(checks, check)
	}
	for _, onGPU := range gpuDirections {
		for to := range matrixLayouts {
			for from := range matrixLayouts {
				for _, types := range [][2]cast.Type{{cast.Float32, cast.Float32}, {cast.BFloat16, cast.Float32}, {cast.Float32, cast.Float16}} {
					if to != "repeated" {
						add([]int64{5, 7}, matrixSide{to, types[0], onGPU.to}, matrixSide{from, types[1], onGPU.from})
					}
				}
			}
		}
		add([]int64{1030, 1024}, matrixSide{"dense", cast.Float32, onGPU.to}, matrixSide{"dense", cast.Float32, onGPU.from}) // more than a piece
	}
	require.NoError(t, elements.CopyAll(t.Context(), jobs))
	for _, check := range checks {
		check()
	}
}

func TestGPUElementsMayBeMoreThanAStage(t *testing.T) {
	needGPU(t)
	for _, onGPU := range gpuDirections {
		job, check := matrixJob(t, []int64{520, 1024}, matrixSide{"transposed", cast.Float32, onGPU.to}, matrixSide{"padded", cast.BFloat16, onGPU.from}, 1)
		require.NoError(t, job.Copy())
		check()
	}
}

func TestGPUElementsReportBadHostMemory(t *testing.T) {
	needGPU(t)
	bad := must(unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	defer func() { _ = unix.Munmap(bad) }()
	shape := []int64{5, 7}
	for _, layout := range []string{"dense", "transposed"} {
		_, gpu, _ := matrixSide{layout, cast.Float32, true}.view(t, shape, 1)
		host := elements.Dense(bad, shape, 4, cast.Float32)
		for _, job := range []elements.Job{{Shape: shape, To: gpu, From: host}, {Shape: shape, To: host, From: gpu}} {
			assert.ErrorIs(t, job.Copy(), transport.ErrLocalMemory)
		}
	}
}
