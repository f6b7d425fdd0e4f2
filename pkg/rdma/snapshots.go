package rdma

import (
	"context"
	"log/slog"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/session"
	"monarch_rdma/internal/wire"
)

// MaxSnapshots is the most copies that a model can serve.
const MaxSnapshots = wire.MaxSnapshots

// Original is an array that snapshots are copied from. It is never exposed. If it is on a GPU,
// its Backing has to say so, and whatever was queued to fill it has to end before its update does.
type Original struct {
	Key   string
	Array Array
	// CastTo, unless empty, is the dtype of its copies. Both it and the array's own have to be
	// float64, float32, float16 or bfloat16.
	CastTo string
	// Numpy has Python read it back as a numpy array.
	Numpy bool
}

// ExposeSnapshots makes a read-only model that serves up to n copies of some arrays, in host
// memory that holders on this host map. It returns once the first copy has been made.
//
// Its updates never wait for a reader. Each is copied as it ends, if a copy is free. Otherwise
// it is copied in the background once one is, unless the next update comes first. So the arrays
// may change only during an update, and have to stay until the model has been dropped.
// Of the options, only [OnRelease] has an effect.
func (m *Manager) ExposeSnapshots(ctx context.Context, originals []Original, n int, options ModelOptions, access ...ExposeOption) (*ModelOwner, error) {
	if n < 1 || n > MaxSnapshots {
		return nil, invalid("a model can serve from 1 to %d snapshots, not %d", MaxSnapshots, n)
	}
	if err := options.check(); err != nil {
		return nil, err
	}
	versions, counter, err := m.newCounter(append([]ExposeOption{ReadOnly()}, access...))
	if err != nil {
		return nil, err
	}
	versions.handle.AnnounceSnapshots()
	o := &ModelOwner{manager: m}
	first := wire.Rank{Versions: versions.handle, Follows: options.Changing}
	o.rank, err = m.server.Load().models.AddSnapshots(ctx, counter, options.Version, n, host{m}, originalsOf(originals), options.Outline)
	if err == nil {
		first.Table, first.Outline = o.rank.Snapshots.Documents()
	}
	if o.model, err = newModel(wire.Model{Ranks: []wire.Rank{first}}, err); err != nil {
		_, _ = m.StartDrop(versions, NoTimeout) // nobody has its handle, so nothing holds that up
		return nil, err
	}
	return o, nil
}

// SetOriginals is [ModelOwner.SetTensors] for a model that serves snapshots. The earlier arrays
// are then free. Holders notice nothing unless keys, shapes, dtypes or ties have changed.
func (o *ModelOwner) SetOriginals(originals []Original) error {
	if o.rank.Snapshots == nil {
		return invalid("this model serves no snapshots: use SetTensors")
	}
	return o.rank.Snapshots.SetOriginals(originalsOf(originals))
}

func originalsOf(originals []Original) []session.Original {
	all := make([]session.Original, len(originals))
	for i := range originals {
		o := &originals[i]
		memory := session.Memory{Bytes: o.Array.Data, Backing: o.Array.Backing.backing}
		all[i] = session.Original{Key: o.Key, Local: *o.Array.local(), Memory: memory, CastTo: o.CastTo, Numpy: o.Numpy}
	}
	return all
}

// host is a manager as a [session.Host].
type host struct{ manager *Manager }

func (host) Allocate(size int) (session.Segment, error) {
	shared, err := NewShared(size)
	if err != nil {
		return nil, err
	}
	_ = unix.Madvise(shared.Bytes(), unix.MADV_DONTFORK) // a forked child would only keep it alive
	return segment{shared}, nil
}

func (h host) Expose(data []byte) (wire.Handle, error) {
	b, err := h.manager.Expose(data, ReadOnly())
	return b.handle, err
}

func (h host) Warn(message string) { h.manager.log(slog.LevelWarn, "%s", message) }

// segment is shared memory as a [session.Segment].
type segment struct{ Shared }

// Discard leaves the pages until Free where the kernel cannot punch holes.
func (s segment) Discard() { _ = unix.Madvise(s.Bytes(), unix.MADV_REMOVE) }
