package shard

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"monarch_rdma/internal/wire"
)

// Replicas returns the shards that have elements, with those that hold the same box
// together. Both the boxes and their shards keep their order.
func Replicas(shards []wire.Shard) (boxes [][]*wire.Shard) {
	if len(shards) == 1 && !shards[0].Empty() {
		return [][]*wire.Shard{{&shards[0]}}
	}
	places := map[string]int{}
	for i := range shards {
		if s := &shards[i]; !s.Empty() {
			name := BoxName(s)
			at, ok := places[name]
			if !ok {
				at, boxes = len(boxes), append(boxes, nil)
				places[name] = at
			}
			boxes[at] = append(boxes[at], s)
		}
	}
	return boxes
}

// BoxName is equal for shards that hold the same box.
func BoxName(s *wire.Shard) string {
	var name []byte
	for d := range s.Shape {
		name = binary.AppendVarint(binary.AppendVarint(name, s.Origin[d]), s.Shape[d])
	}
	return string(name)
}

// Elements returns how many a shape has.
func Elements(shape []int64) int64 {
	count := int64(1)
	for _, n := range shape {
		count *= n
	}
	return count
}

// Overlap reports whether two shards share elements without being replicas.
func Overlap(shards []wire.Shard) bool {
	var boxes []*wire.Shard
	for _, replicas := range Replicas(shards) {
		boxes = append(boxes, replicas[0])
	}
	if len(boxes) < 2 {
		return false
	}
	// Sorted along the dimension that tells most of them apart, each need meet only its neighbours.
	dim := mostVaried(boxes)
	slices.SortFunc(boxes, func(a, b *wire.Shard) int { return cmp.Compare(a.Origin[dim], b.Origin[dim]) })
	for i, a := range boxes {
		for _, b := range boxes[i+1:] {
			if b.Origin[dim] >= a.Origin[dim]+a.Shape[dim] {
				break
			}
			if intersect(a, b) {
				return true
			}
		}
	}
	return false
}

func mostVaried(boxes []*wire.Shard) (dim int) {
	most := 0
	for d := range boxes[0].Shape {
		origins := map[int64]bool{}
		for _, box := range boxes {
			origins[box.Origin[d]] = true
		}
		if len(origins) > most {
			dim, most = d, len(origins)
		}
	}
	return dim
}

func intersect(a, b *wire.Shard) bool {
	for d := range a.Shape {
		if a.Origin[d] >= b.Origin[d]+b.Shape[d] || b.Origin[d] >= a.Origin[d]+a.Shape[d] {
			return false
		}
	}
	return true
}

// A Choice says which of several replicas a reader takes. The zero value takes the first.
type Choice struct {
	// Seed differs between readers, which spreads them over the replicas.
	Seed uint32
	// Near, if not nil, reports whether an owner is on the reader's host. Those are preferred.
	Near func(*wire.Owner) bool
}

func (c Choice) of(replicas []*wire.Shard) *wire.Shard {
	if len(replicas) > 1 && c.Near != nil {
		near := slices.DeleteFunc(slices.Clone(replicas), func(s *wire.Shard) bool { return !c.Near(s.Buffer.Owner) })
		if len(near) > 0 {
			replicas = near
		}
	}
	return replicas[int(c.Seed)%len(replicas)]
}

// Format writes a shape as Python does, such as (2, 3) or (4,).
func Format(shape []int64) string {
	inner := strings.ReplaceAll(strings.Trim(fmt.Sprint(shape), "[]"), " ", ", ")
	if len(shape) == 1 {
		inner += ","
	}
	return "(" + inner + ")"
}
