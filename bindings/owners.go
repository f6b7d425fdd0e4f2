package bindings

import (
	"context"
	"sync"

	"monarch_rdma/internal/fault"
	"monarch_rdma/pkg/rdma"
)

// owners is this process's models, each by the id of its versions, until that is released.
var owners table[*owner]

type owner struct {
	*rdma.ModelOwner

	mu     sync.Mutex
	inside *update // that has begun and not ended
}

// updates is those that have been asked for and not ended, by numbers that Python has chosen.
var updates table[*update]

type update struct {
	*rdma.Update
	owner  *owner
	thread int64
}

func ownerOf(id int64) (*owner, error) {
	if o := owners.get(id); o != nil {
		return o, nil
	}
	return nil, fault.Errorf(fault.Dropped, "cannot update a StateDictBuffer that has been dropped")
}

func (o *owner) current() *update {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.inside
}

// entry is a key and the handle of its tensor.
type entry struct {
	Key    string
	Handle []byte
}

func parseTensors(entries string) ([]rdma.Named[rdma.Tensor], error) {
	all, err := parse[[]entry](entries)
	tensors := make([]rdma.Named[rdma.Tensor], len(all))
	for i := 0; i < len(all) && err == nil; i++ {
		tensors[i].Key = all[i].Key
		tensors[i].Value, err = rdma.ParseTensor(all[i].Handle)
	}
	return tensors, err
}

// ExposeModel takes a list of entries, and returns the id of the model's versions and its handle.
func ExposeModel(entries, outline string, version int64, changing, readOnly bool) (string, error) {
	return document(func() (any, error) {
		tensors, err := parseTensors(entries)
		if err != nil {
			return nil, err
		}
		options := rdma.ModelOptions{Version: version, Outline: outline, Changing: changing}
		return fileOwner(manager.ExposeModel(tensors, options, exposeOptions(-1, readOnly, false)...))
	})
}

// fileOwner keeps a model that has just been made, unless that failed. It returns the id of its versions and its handle.
func fileOwner(o *rdma.ModelOwner, err error) (any, error) {
	if err != nil {
		return nil, err
	}
	id := int64(o.Model().Buffers()[0].ID())
	owners.set(id, &owner{ModelOwner: o})
	handle, err := o.Model().MarshalBinary()
	return [2]any{id, handle}, err
}

// original is an array that snapshots are copied from.
type original struct {
	array
	CastTo string
}

func parseOriginals(text string) ([]rdma.Original, error) {
	all, err := parse[[]original](text)
	originals := make([]rdma.Original, len(all))
	for i := range all {
		o := &all[i]
		originals[i] = rdma.Original{Key: o.Key, Array: o.array.array(), CastTo: o.CastTo, Numpy: o.Numpy}
	}
	return originals, err
}

// ExposeSnapshots starts making the first copy of a list of originals. Its value is as ExposeModel's.
func ExposeSnapshots(ticket int64, timeout float64, originals string, n int64, outline string, version int64, changing bool) (int64, error) { //nolint:revive // gopy needs every parameter named
	var all []rdma.Original
	if _, err := nothing(func() (err error) {
		all, err = parseOriginals(originals)
		return err
	}); err != nil {
		return 0, err
	}
	options := rdma.ModelOptions{Version: version, Outline: outline, Changing: changing}
	return inBackground(ticket, func() (any, error) {
		return fileOwner(manager.ExposeSnapshots(context.Background(), all, int(n), options, reportRelease))
	})
}

// OwnModel returns the id of the versions of a session's model, if that is one rank of this process's. Otherwise it is zero.
func OwnModel(id int64) (int64, error) {
	return number(func() (int64, error) {
		buffers := object[*session](id).handle.Buffers()
		return flag(len(buffers) == 1 && manager.Owns(buffers[0])) * int64(buffers[0].ID()), nil
	})
}

// SetTensors is [rdma.ModelOwner.SetTensors].
func SetTensors(id int64, entries string) (int64, error) {
	return nothing(func() error {
		o, err := ownerOf(id)
		if err != nil {
			return err
		}
		tensors, err := parseTensors(entries)
		if err != nil {
			return err
		}
		return o.SetTensors(tensors)
	})
}

// SetOriginals is [rdma.ModelOwner.SetOriginals].
func SetOriginals(id int64, originals string) (int64, error) {
	return nothing(func() error {
		o, err := ownerOf(id)
		if err != nil {
			return err
		}
		all, err := parseOriginals(originals)
		if err != nil {
			return err
		}
		return o.SetOriginals(all)
	})
}

// SetOutline is [rdma.ModelOwner.SetOutline].
func SetOutline(id int64, outline string) (int64, error) {
	return nothing(func() error {
		o, err := ownerOf(id)
		if err != nil {
			return err
		}
		return o.SetOutline(outline)
	})
}

// StartUpdate asks for an update by some thread, to a version or, if that is negative, the next.
// Its number has to be passed to [EndUpdate], whatever comes of this call.
func StartUpdate(ticket int64, timeout float64, id, updateID, thread, version int64) (int64, error) {
	return start(ticket, func() (*rdma.Transfer, error) {
		o, err := ownerOf(id)
		if err != nil {
			return nil, err
		}
		if inside := o.current(); inside != nil && inside.thread == thread {
			return nil, fault.Errorf(fault.Failed, "updating() is not reentrant, and this thread is already inside it")
		}
		u := &update{owner: o, thread: thread}
		if version < 0 {
			u.Update, err = o.StartUpdate(duration(timeout))
		} else {
			u.Update, err = o.StartUpdateTo(version, duration(timeout))
		}
		if err != nil {
			return nil, err
		}
		updates.set(updateID, u)
		return u.Ready, nil
	})
}

// BeginUpdate is [rdma.Update.Begin].
func BeginUpdate(updateID int64) (int64, error) {
	return nothing(func() error {
		u := updates.get(updateID)
		u.Begin()
		u.owner.mu.Lock()
		defer u.owner.mu.Unlock()
		u.owner.inside = u
		return nil
	})
}

// Updating returns 1 if an update of a model has begun and not ended.
func Updating(id int64) (int64, error) {
	return number(func() (int64, error) {
		o := owners.get(id)
		return flag(o != nil && o.current() != nil), nil
	})
}

// takeUpdate returns an update that is about to end, or nil if it has.
func takeUpdate(updateID int64) *update {
	u := updates.take(updateID)
	if u != nil {
		u.owner.mu.Lock()
		defer u.owner.mu.Unlock()
		if u.owner.inside == u {
			u.owner.inside = nil
		}
	}
	return u
}

// CommitUpdate is [rdma.Update.StartCommit], for an update that has begun.
func CommitUpdate(ticket int64, timeout float64, updateID int64) (int64, error) { //nolint:revive // gopy needs every parameter named
	return start(ticket, func() (*rdma.Transfer, error) {
		u := takeUpdate(updateID)
		if u == nil {
			return nil, fault.Errorf(fault.Failed, "this update has ended already")
		}
		t, err := u.StartCommit()
		if err != nil {
			u.End(false)
		}
		return t, err
	})
}

// EndUpdate is [rdma.Update.End], if there is such an update. One that has to make a snapshot ends by [CommitUpdate].
func EndUpdate(updateID int64, complete bool) (int64, error) {
	return nothing(func() error {
		if u := takeUpdate(updateID); u != nil {
			u.End(complete)
		}
		return nil
	})
}
