package session

import (
	"fmt"
	"reflect"
	"slices"
	"sync"

	"monarch_rdma/internal/cast"
	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/elements"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/model"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Original is a live tensor, which snapshots are copied from.
type Original struct {
	Key string
	shard.Local
	Memory Memory
	CastTo string // the dtype of its copies, or empty for its own
	Numpy  bool   // see [wire.Tensor]
}

// alignment is that of each tensor in a copy.
const alignment = 64

// layout is where the tensors lie in every copy of one generation of the table.
type layout struct {
	size int64
	// table gets its generation and its buffer as the first copy is made.
	table   wire.Table
	encoded func() string
}

// originals is the live tensors, ready to be copied.
type originals struct {
	layout *layout
	jobs   []elements.Job // whose destinations have no memory yet
	gpu    *cuda.Device   // one that some of them are on, or nil
}

// layOut packs tensors densely, and those that are tied once.
func layOut(all []Original) (*originals, error) {
	if err := checkCount(len(all)); err != nil {
		return nil, err
	}
	l := &layout{table: wire.Table{Entries: make([]wire.Entry, 0, len(all))}}
	l.encoded = sync.OnceValue(func() string { return string(l.table.Append(nil)) })
	laid := &originals{layout: l}
	var problems model.Problems
	keys, offsets := map[string]bool{}, map[string]int64{}
	for i := range all {
		o := &all[i]
		tensor, job, err := o.dense()
		if !checkKey(o.Key, keys, &problems) {
			continue
		}
		if err != nil {
			problems.Add(o.Key, "%v", err)
			continue
		}
		if s := &tensor.Shards[0]; !s.Empty() {
			place := o.place()
			if _, tied := offsets[place]; !tied {
				offsets[place], job.To.Offset = l.size, l.size
				l.size += (shard.Elements(s.Shape)*tensor.ItemSize + alignment - 1) / alignment * alignment
				laid.jobs = append(laid.jobs, job)
			}
			s.Offset = offsets[place]
			if job.From.GPU != nil {
				laid.gpu = job.From.GPU
			}
		}
		if l.size > wire.MaxTensorSize {
			return nil, fault.Errorf(fault.Invalid, "a snapshot can have %d bytes at most", int64(wire.MaxTensorSize))
		}
		l.table.Entries = append(l.table.Entries, wire.Entry{Key: o.Key, Tensor: tensor})
	}
	l.size = max(l.size, alignment)
	return laid, problems.Err(cannotExpose)
}

// dense returns the tensor as it is in a copy, at offset zero of no buffer, and the job that puts it there.
func (o *Original) dense() (t wire.Tensor, job elements.Job, err error) {
	bounds := wire.Handle{Range: wire.Range{Size: uint64(max(len(o.Memory.Bytes), 1))}, Owner: new(wire.Owner)}
	if t, err = o.Exposed(bounds); err != nil {
		return t, job, err
	}
	s := &t.Shards[0]
	if len(o.Memory.Bytes) == 0 && !s.Empty() {
		return t, job, fmt.Errorf("a tensor of shape %s has no bytes", shard.Format(s.Shape))
	}
	job = elements.Job{Shape: s.Shape, From: elements.View{
		Memory: o.Memory.Bytes, GPU: o.Memory.Backing.Device(), Offset: s.Offset, Strides: s.Strides, ItemSize: t.ItemSize,
	}}
	if o.CastTo != "" && o.CastTo != o.DType {
		job.From.Type, job.To.Type = cast.Of(o.DType), cast.Of(o.CastTo)
		if job.From.Type.Size() != t.ItemSize || !job.To.Type.Valid() {
			return t, job, fmt.Errorf("cannot cast %s to %s", o.DType, o.CastTo)
		}
		t.DType, t.ItemSize = o.CastTo, job.To.Type.Size()
	}
	s.Buffer, s.Offset, s.Strides = wire.Handle{}, 0, stride.Dense(s.Shape, t.ItemSize).Strides
	job.To.Strides, job.To.ItemSize, t.Numpy = s.Strides, t.ItemSize, o.Numpy
	return t, job, nil
}

// place is equal for originals whose copies would hold the same bytes, because they are tied.
func (o *Original) place() string {
	name := wire.AppendValue(nil, int64(transport.AddressOf(o.Memory.Bytes))+o.Layout.Offset)
	for _, n := range slices.Concat([]int64{o.Layout.ItemSize, int64(len(o.Layout.Shape))}, o.Layout.Shape, o.Layout.Strides) {
		name = wire.AppendValue(name, n)
	}
	return string(name) + o.DType + " " + o.CastTo
}

// same reports whether a new layout differs from this one only in having no buffer yet.
func (l *layout) same(fresh *layout) bool {
	return slices.EqualFunc(l.table.Entries, fresh.table.Entries, func(ours, theirs wire.Entry) bool {
		ours.Shards = []wire.Shard{ours.Shards[0]}
		ours.Shards[0].Buffer = wire.Handle{}
		return reflect.DeepEqual(ours, theirs)
	})
}

// complete gives the table what it lacks.
func (l *layout) complete(generation int64, buffer wire.Handle) {
	l.table.Generation = generation
	for i := range l.table.Entries {
		l.table.Entries[i].Shards[0].Buffer = buffer
	}
}
