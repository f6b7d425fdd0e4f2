package stage

import (
	"slices"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/usermem"
)

// strided is elements of a user's memory, which may be on a GPU.
type strided struct {
	memory []byte
	gpu    *cuda.Device
	shape  []int64
	run    int64
	view   stride.View
}

// Gather copies elements from a GPU, at most wire.StageSize bytes of them, and lends them
// to use in row-major order.
func Gather(gpu *cuda.Device, memory []byte, shape []int64, run int64, view stride.View, use func(dense []byte) error) error {
	own := takeBuffer()
	defer own.give()
	if err := (strided{memory, gpu, shape, run, view}).transfer(own, false); err != nil {
		return err
	}
	return use(own.bytes)
}

// Scatter is the reverse of [Gather]: what fill has written goes to the elements.
func Scatter(gpu *cuda.Device, memory []byte, shape []int64, run int64, view stride.View, fill func(dense []byte) error) error {
	own := takeBuffer()
	defer own.give()
	if err := fill(own.bytes); err != nil {
		return err
	}
	return strided{memory, gpu, shape, run, view}.transfer(own, true)
}

// transfer copies between the elements and a stage, where they lie densely.
func (s strided) transfer(stage *buffer, toMemory bool) error {
	if s.gpu != nil {
		return s.transferOnGPU(stage, toMemory)
	}
	low, high, _ := s.view.Bounds(s.shape, s.run)
	if usermem.Touch(s.memory[low:high], toMemory, func() { s.copy(stage.bytes, toMemory) }) != nil {
		return transport.ErrLocalMemory
	}
	return nil
}

func (s strided) copy(dense []byte, toMemory bool) {
	if toMemory {
		stride.Copy(s.shape, s.run, s.memory, s.view, dense, stride.Dense(s.shape, s.run))
	} else {
		stride.Copy(s.shape, s.run, dense, stride.Dense(s.shape, s.run), s.memory, s.view)
	}
}

// transferOnGPU leaves any change of order to the CPU, since a copy engine is quick only at long runs.
func (s strided) transferOnGPU(stage *buffer, toMemory bool) error {
	p := stride.Plan{Shape: s.shape, Run: s.run, Local: stride.Dense(s.shape, s.run), Remote: s.view}.Simplify()
	sorted := stride.Dense(p.Shape, p.Run)
	copyThrough := func(b *buffer) error {
		rows := stride.Plan{Shape: p.Shape, Run: p.Run, Local: sorted, Remote: p.Remote}.Simplify()
		return b.batch(s.gpu, func(q *cuda.Queue) { s.queue(q, rows, b.bytes, toMemory) })
	}
	if slices.Equal(p.Local.Strides, sorted.Strides) {
		return copyThrough(stage)
	}
	between, unsorted := takeBuffer(), strided{stage.bytes, nil, p.Shape, p.Run, p.Local}
	defer between.give()
	if toMemory {
		unsorted.copy(between.bytes, false)
		return copyThrough(between)
	}
	err := copyThrough(between)
	if err == nil {
		unsorted.copy(between.bytes, true)
	}
	return err
}

// queue copies between the host, as a plan's local side, and the GPU. The longest
// dimension that can be goes in one call.
func (s strided) queue(q *cuda.Queue, p stride.Plan, host []byte, toMemory bool) {
	along := -1
	for d, pitch := range p.Remote.Strides {
		if pitch >= p.Run && pitch <= s.gpu.MaxPitch && (d > 0 || p.Remote.Table == nil) && p.Shape[d] > 1 && (along < 0 || p.Shape[d] > p.Shape[along]) {
			along = d
		}
	}
	if along < 0 {
		p.EachRun(func(local, remote, size int64) {
			q.Copy(directed(s.memory[remote:][:size], host[local:][:size], toMemory))
		})
		return
	}
	height := p.Shape[along]
	p.Shape = slices.Clone(p.Shape)
	p.Shape[along] = 1
	p.EachRun(func(local, remote, width int64) { // no two of these touch on the host, so none are joined
		q.CopyRows(cuda.Rows{Memory: s.memory[remote:], Pitch: p.Remote.Strides[along]},
			cuda.Rows{Memory: host[local:], Pitch: p.Local.Strides[along]}, width, height, toMemory)
	})
}
