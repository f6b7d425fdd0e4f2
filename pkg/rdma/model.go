package rdma

import (
	"fmt"
	"slices"
	"time"

	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/model"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/wire"
)

// Model is a handle to tensors by name, whose readers never see half of an update. Each of
// its ranks is one owner's part. It carries their tables as they were when it was made, so
// its methods connect nothing. It is the same as Python's StateDictBuffer.
type Model struct {
	handle wire.Model
	merged *model.Merged
}

var errZeroModel = invalid("the Model is a zero value")

func newModel(handle wire.Model, err error) (Model, error) {
	if err != nil {
		return Model{}, err
	}
	merged, err := model.Merge(model.Tables(&handle))
	if err != nil {
		return Model{}, err
	}
	return Model{handle, merged}, nil
}

// ParseModel reads a handle written by [Model.MarshalBinary] or by Python's StateDictBuffer.to_bytes.
func ParseModel(data []byte) (Model, error) { return newModel(wire.ParseModel(data)) }

// UnmarshalBinary is [ParseModel].
func (m *Model) UnmarshalBinary(data []byte) (err error) {
	*m, err = ParseModel(data)
	return err
}

// MarshalBinary returns the handle's bytes.
func (m Model) MarshalBinary() ([]byte, error) {
	if m.merged == nil {
		return nil, errZeroModel
	}
	return m.handle.Append(nil), nil
}

// MergeModels returns the handles of several ranks as one model, which is read at one
// step of training across all of them.
func MergeModels(parts ...Model) (Model, error) {
	handles := make([]*wire.Model, len(parts))
	for i := range parts {
		handles[i] = &parts[i].handle
	}
	return newModel(model.Join(handles))
}

// Keys returns the names of its tensors, in the owners' order.
func (m Model) Keys() []string {
	if m.merged == nil {
		return nil
	}
	return slices.Clone(m.merged.Keys)
}

// Tensor returns one of them, whose transfers take no notice of versions. That of a rank
// that serves snapshots is dropped as soon as a later version is copied.
func (m Model) Tensor(key string) (Tensor, bool) {
	if m.merged == nil || m.merged.Tensor(key) == nil {
		return Tensor{}, false
	}
	return Tensor{m.merged.Tensor(key).Tensor}, true
}

// Generation is a number that rises whenever the table of any rank changes.
func (m Model) Generation() (sum int64) {
	for i := range m.handle.Ranks {
		sum += m.handle.Ranks[i].Table.Generation
	}
	return sum
}

// Changing reports whether some rank was exposed with [ModelOptions.Changing].
func (m Model) Changing() bool {
	return slices.ContainsFunc(m.handle.Ranks, func(r wire.Rank) bool { return r.Follows })
}

// Outlines returns, for each rank, what its state has besides tensors: see [ModelOwner.SetOutline].
func (m Model) Outlines() []string {
	outlines := make([]string, len(m.handle.Ranks))
	for i := range outlines {
		outlines[i] = m.handle.Ranks[i].Outline.Text
	}
	return outlines
}

// Buffers returns what to drop in order to revoke the model. Each rank has one at least.
func (m Model) Buffers() (buffers []Buffer) {
	seen := map[wire.Range]bool{}
	for _, rank := range m.handle.Ranks {
		buffers = append(buffers, Buffer{rank.Versions})
		if rank.Versions.HasModelService() { // whose drop is that of its tensors too
			continue
		}
		for _, entry := range rank.Table.Entries {
			for _, s := range entry.Shards {
				if !seen[s.Buffer.Range] {
					seen[s.Buffer.Range], buffers = true, append(buffers, Buffer{s.Buffer})
				}
			}
		}
	}
	return buffers
}

// Format prints a description without the buffers' keys, whatever the verb.
func (m Model) Format(f fmt.State, _ rune) {
	_, _ = fmt.Fprintf(f, "model of %d tensors in %d ranks", len(m.Keys()), len(m.handle.Ranks))
}

// Named is a tensor or an array with its key in a model.
type Named[T Tensor | Array] struct {
	Key   string
	Value T
}

// ModelOptions adjust [Manager.ExposeModel] and [Manager.ExposeSnapshots].
type ModelOptions struct {
	Version int64  // the first
	Outline string // see [ModelOwner.SetOutline]
	// Changing tells holders that SetTensors may give the model other keys, shapes or dtypes.
	Changing bool
}

func (o *ModelOptions) check() error {
	if o.Version < 0 {
		return invalid("a version cannot be negative, as %d is", o.Version)
	}
	return nil
}

// ModelOwner is an owner's side of a model, or of its rank of one.
type ModelOwner struct {
	manager *Manager
	rank    *session.Rank
	model   Model
}

// ExposeModel makes a model of tensors that this manager has exposed, and takes them over:
// they are dropped with it. Keys that are tied share one [Tensor]. With [ReadOnly], holders
// can neither update nor drop the model.
func (m *Manager) ExposeModel(tensors []Named[Tensor], options ModelOptions, access ...ExposeOption) (*ModelOwner, error) {
	if err := options.check(); err != nil {
		return nil, err
	}
	versions, rank, err := m.newRank(options.Version, access)
	if err != nil {
		return nil, err
	}
	o := &ModelOwner{manager: m, rank: rank}
	if err = o.SetOutline(options.Outline); err == nil {
		err = o.SetTensors(tensors)
	}
	writable := rank.OpenToWriters() && !slices.ContainsFunc(tensors, func(t Named[Tensor]) bool {
		return slices.ContainsFunc(t.Value.Buffers(), Buffer.ReadOnly)
	})
	first := wire.Rank{Versions: versions.handle, Writable: writable, Follows: options.Changing}
	first.Table, first.Outline = rank.Documents()
	if o.model, err = newModel(wire.Model{Ranks: []wire.Rank{first}}, err); err != nil {
		_, _ = m.StartDrop(versions, NoTimeout) // nobody has its handle, so that is immediate
		return nil, err
	}
	return o, nil
}

// Model returns the handle.
func (o *ModelOwner) Model() Model { return o.model }

// StartUpdate is [Manager.StartUpdate] for the model. Whatever changes its tensors belongs
// between that update's Begin and End.
func (o *ModelOwner) StartUpdate(timeout time.Duration) (*Update, error) {
	return o.manager.startUpdate(o.model.Buffers()[0], gate.Update{}, timeout)
}

// StartUpdateTo is StartUpdate with the trainer's own number for the new version, which has
// to rise. Ranks are then matched by those numbers.
func (o *ModelOwner) StartUpdateTo(version int64, timeout time.Duration) (*Update, error) {
	return o.manager.startUpdate(o.model.Buffers()[0], gate.Update{Numbered: true, Version: version}, timeout)
}

// SetTensors replaces all the model's tensors, during an update. Holders find the new ones
// through the handles that they have. Those that are no longer among them are dropped.
func (o *ModelOwner) SetTensors(tensors []Named[Tensor]) error {
	if o.rank.Snapshots != nil {
		return invalid("this model serves snapshots: use SetOriginals")
	}
	entries := make([]wire.Entry, len(tensors))
	for i, t := range tensors {
		entries[i] = wire.Entry{Key: t.Key, Tensor: t.Value.tensor}
	}
	return o.rank.SetTable(entries)
}

// SetOutline replaces, during an update, what the state has besides tensors: its containers
// and plain values, as the JSON that docs/formats.md describes. It is empty for a flat
// mapping of tensors.
func (o *ModelOwner) SetOutline(outline string) error { return o.rank.SetOutline(outline) }
