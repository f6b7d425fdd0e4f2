package replica

import (
	"fmt"
	"slices"

	"monarch_rdma/internal/cast"
	"monarch_rdma/internal/model"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Tensor is one of a replica's own.
type Tensor struct {
	Key string
	shard.Local
	session.Memory
}

// Load fills some of a replica's tensor from one of the owner's.
type Load struct {
	Key    string // the owner's
	Target int    // the place of ours in the state
	// Part is nil if ours is the owner's tensor, or the box of it that it says.
	Part *Part
}

// Part is a strided copy, with its casts.
type Part struct {
	From  shard.Flat
	Via   string // a dtype that the values pass through, or empty
	To    shard.Layout
	DType string // of To
	// ByCaller marks elements that the caller writes itself. Only To and DType count then.
	ByCaller bool
}

// A Loader says how a model fills a state. It is asked again when the model has other keys,
// shapes or dtypes. Where loads overlap, the later wins.
type Loader func(*session.View) ([]Load, error)

// casts is the dtypes that a value has in the owner, on its way, and here. All are
// [cast.None] if its bytes stay as they are. Otherwise via is no wider than from.
type casts struct{ from, via, to cast.Type }

// reversible reports whether values can be turned back, from how they are held here to how they have travelled.
func (c casts) reversible() bool { return c.via == c.to || c.via.Size() < c.to.Size() }

// A move is a load that has passed its checks. Its elements are of 1, 2, 4 or 8 bytes.
type move struct {
	Load
	tensor   *model.Tensor // nil if it is by the caller
	from     shard.Flat    // in the owner's elements, of which each has `split` of the move's
	split    int64
	shape    []int64
	casts    casts
	itemSize int64          // here
	views    [2]stride.View // by store
}

func (m *move) footprint(state []Tensor) stride.Footprint {
	return footprintOf(state[m.Target].Bytes, m.shape, m.itemSize, m.views[inState])
}

func footprintOf(memory []byte, shape []int64, itemSize int64, view stride.View) stride.Footprint {
	if slices.Contains(shape, 0) {
		return stride.Span(0, 0)
	}
	view.Offset += int64(transport.AddressOf(memory))
	return stride.NewFootprint(shape, itemSize, view)
}

// checkLayout refuses one that cannot be written.
func checkLayout(l *shard.Layout, size int) error {
	bytes := float64(l.ItemSize)
	for _, n := range l.Shape {
		bytes *= float64(max(n, 1))
	}
	if len(l.Shape) != len(l.Strides) || len(l.Shape) > stride.MaxDims || l.Index != nil || l.ItemSize <= 0 || bytes > wire.MaxTensorSize ||
		slices.ContainsFunc(l.Shape, func(n int64) bool { return n < 0 }) {
		return fmt.Errorf("the layout is malformed: shape %v, strides %v, items of %d bytes", l.Shape, l.Strides, l.ItemSize)
	}
	if slices.Contains(l.Shape, 0) {
		return nil
	}
	view := stride.View{Offset: l.Offset, Strides: l.Strides}
	if low, high, ok := view.Bounds(l.Shape, l.ItemSize); !ok || low < 0 || high > int64(size) {
		return fmt.Errorf("the layout reaches outside its %d bytes", size)
	}
	return nil
}

// wholePart is the part that a load with none stands for.
func wholePart(ours *Tensor, theirs *model.Tensor) (*Part, error) {
	if !slices.Equal(ours.Shape(), theirs.Shape) {
		return nil, fmt.Errorf("shape %s here, %s in the owner", shard.Format(ours.Shape()), shard.Format(theirs.Shape))
	}
	from := shard.Flat{Shape: ours.Layout.Shape, Strides: stride.Dense(theirs.Shape, 1).Strides}
	for d, at := range ours.Origin {
		from.Offset += at * from.Strides[d]
	}
	return &Part{From: from, To: ours.Layout, DType: ours.DType}, nil
}

// newMove checks a load whose target is in range.
func newMove(load Load, ours *Tensor, merged *model.Merged) (m move, err error) {
	m.Load, m.split = load, 1
	part := load.Part
	if part == nil || !part.ByCaller {
		if m.tensor = merged.Tensor(load.Key); m.tensor == nil {
			return m, fmt.Errorf("the owner has no %s", wire.Printable(load.Key))
		}
	}
	if part == nil {
		if part, err = wholePart(ours, m.tensor); err != nil {
			return m, err
		}
	}
	to := &part.To
	if err := checkLayout(to, len(ours.Bytes)); err != nil {
		return m, err
	}
	m.from, m.shape, m.itemSize, m.views[inState] = part.From, to.Shape, to.ItemSize, stride.View{Offset: to.Offset, Strides: to.Strides}
	switch {
	case m.tensor == nil:
		return m, nil
	case !slices.Equal(part.From.Shape, to.Shape) || len(part.From.Strides) != len(to.Shape):
		return m, fmt.Errorf("a load has shape %s here, %s in the owner", shard.Format(to.Shape), shard.Format(part.From.Shape))
	case !footprintOf(ours.Bytes, m.shape, m.itemSize, m.views[inState]).Distinct():
		return m, fmt.Errorf("its elements share memory, as an expanded tensor's do (shape %v, strides %v)", to.Shape, to.Strides)
	}
	if m.casts, err = castsOf(&m.tensor.Tensor, part); err != nil {
		return m, err
	}
	// An element of another size becomes a dimension, so that any fits a block.
	unit := min(m.itemSize&-m.itemSize, 8)
	m.split = m.itemSize / unit
	return m, nil
}

func castsOf(theirs *wire.Tensor, part *Part) (casts, error) {
	if theirs.DType == part.DType && theirs.ItemSize == part.To.ItemSize && (part.Via == "" || part.Via == part.DType) {
		return casts{}, nil
	}
	c := casts{cast.Of(theirs.DType), cast.Of(part.Via), cast.Of(part.DType)}
	if !c.from.Valid() || !c.to.Valid() || c.from.Size() != theirs.ItemSize || c.to.Size() != part.To.ItemSize || part.Via != "" && !c.via.Valid() {
		return c, fmt.Errorf("dtype %s here, %s in the owner", part.DType, wire.Printable(theirs.DType))
	}
	// A dtype that loses nothing may as well be the narrower end, in which the values then travel.
	if part.Via == "" || c.via == c.from || c.via.Size() > c.from.Size() {
		if c.via = c.to; c.to.Size() > c.from.Size() {
			c.via = c.from
		}
	}
	if c.from == c.via && c.via == c.to {
		return casts{}, nil
	}
	return c, nil
}

// ByKey returns the loader that fills each tensor from the owner's of the same key. If rename
// is not nil, it turns an owner's key into ours, or leaves it out.
func ByKey(state []Tensor, rename func(string) (string, bool)) Loader {
	places := make(map[string]int, len(state))
	var twice model.Problems
	for at := range state {
		if _, ok := places[state[at].Key]; ok {
			twice.Add(state[at].Key, "is there twice")
		}
		places[state[at].Key] = at
	}
	return func(view *session.View) (loads []Load, err error) {
		problems, filledBy := twice, map[int]string{}
		for _, key := range view.Merged.Keys {
			ours, wanted := key, true
			if rename != nil {
				ours, wanted = rename(key)
			}
			at, ok := places[ours]
			if !wanted || !ok {
				continue
			}
			if other, taken := filledBy[at]; taken {
				problems.Add(ours, "both %s and %s are renamed to it", wire.Printable(other), wire.Printable(key))
			}
			filledBy[at], loads = key, append(loads, Load{Key: key, Target: at})
		}
		return loads, problems.Err(model.Mismatch)
	}
}
