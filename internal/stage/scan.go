package stage

import (
	"io"
	"slices"

	"monarch_rdma/internal/region"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/wire"
)

// Scan writes the elements of a view of a leased region, in the order of their indexes.
// The region may be on a GPU. The view has to have elements, and no table.
func Scan(r *region.Region, shape []int64, itemSize int64, view stride.View, to io.Writer) error {
	// An element's own bytes are one more dimension, so that any element fits a chunk.
	shape, view.Strides = slices.Concat(shape, []int64{itemSize}), slices.Concat(view.Strides, []int64{1})
	plan := stride.Plan{Shape: shape, Run: 1, Local: stride.Dense(shape, 1), Remote: view}
	count, chunk := plan.Chunks(wire.StageSize, wire.MaxTable)
	own := takeBuffer()
	defer own.give()
	for i := range count {
		b := chunk(i)
		if err := (strided{r.Data, r.GPU, b.Shape, b.Run, b.Remote}).transfer(own, false); err != nil {
			return err
		}
		if _, err := to.Write(own.bytes[:b.Runs()]); err != nil {
			return err
		}
	}
	return nil
}
