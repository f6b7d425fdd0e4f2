package elements

import (
	"iter"
	"slices"

	"monarch_rdma/internal/cast"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/stride"
)

// Job is a copy between two views that do not overlap, and whose bounds the caller has
// checked. It casts if their types differ and neither is None. An empty shape is one element.
type Job struct {
	Shape    []int64
	To, From View
}

// Copy does the job in the calling goroutine. Host memory that cannot be used gives
// transport.ErrLocalMemory.
func (j *Job) Copy() error {
	if err := j.check(); err != nil {
		return err
	}
	var b batch
	if err := b.add(j); err != nil {
		return err
	}
	return b.flush()
}

func (j *Job) casts() bool {
	return j.To.Type != j.From.Type && j.To.Type != cast.None && j.From.Type != cast.None
}

func (j *Job) check() error {
	to, from := &j.To, &j.From
	if j.casts() {
		if !to.Type.Valid() || !from.Type.Valid() || to.ItemSize != to.Type.Size() || from.ItemSize != from.Type.Size() {
			return fault.Errorf(fault.Invalid, "cannot cast %v of %d bytes to %v of %d", from.Type, from.ItemSize, to.Type, to.ItemSize)
		}
	} else if to.ItemSize != from.ItemSize {
		return fault.Errorf(fault.Invalid, "cannot copy elements of %d bytes to elements of %d", from.ItemSize, to.ItemSize)
	}
	return nil
}

// size returns the bytes of the wider side.
func (j *Job) size() int64 {
	size := max(j.To.ItemSize, j.From.ItemSize)
	for _, n := range j.Shape {
		size *= n
	}
	return size
}

// pieces cuts a job that has elements into jobs of at most size bytes, with as few dimensions
// as can be. They follow the destination's order in memory, or the source's if only that is on a GPU.
func (j *Job) pieces(size int64) iter.Seq[*Job] {
	whole := *j
	if !j.casts() { // as bytes, so that an element of any size can be cut
		whole.Shape = append(slices.Clip(j.Shape), j.To.ItemSize)
		for _, v := range []*View{&whole.To, &whole.From} {
			v.Strides, v.ItemSize, v.Type = append(slices.Clip(v.Strides[:len(j.Shape)]), 1), 1, cast.None
		}
	}
	leader, other := &whole.To, &whole.From
	if other.GPU != nil && leader.GPU == nil {
		leader, other = other, leader
	}
	// Without a run, Simplify keeps the innermost dimension, whose stride a cast changes.
	p := stride.Plan{Shape: whole.Shape, Local: other.layout(), Remote: leader.layout()}.Simplify()
	if len(p.Shape) == 0 {
		p.Shape, p.Local.Strides, p.Remote.Strides = []int64{1}, []int64{0}, []int64{0}
	}
	p.Run = max(leader.ItemSize, other.ItemSize)
	count, chunk := p.Chunks(size, 0)
	return func(yield func(*Job) bool) {
		for i := range count {
			c := chunk(i)
			whole.Shape = c.Shape
			leader.Offset, leader.Strides = c.Remote.Offset, c.Remote.Strides
			other.Offset, other.Strides = c.Local.Offset, c.Local.Strides
			if piece := whole; !yield(&piece) {
				return
			}
		}
	}
}
