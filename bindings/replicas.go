package bindings

import (
	"context"
	"errors"
	"sync"

	"monarch_rdma/internal/replica"
	"monarch_rdma/pkg/rdma"
)

// NewReplica returns a replica of a session's model, with an empty state.
func NewReplica(id int64, share bool) (int64, error) {
	return number(func() (int64, error) {
		r, err := object[*session](id).NewReplica(rdma.ReplicaState{}, rdma.ReplicaOptions{Private: !share})
		if err != nil {
			return 0, err
		}
		return objects.add(r), nil
	})
}

// SetReplicaState takes lists of arrays and of [rdma.Load]s, which are good for the newest tables
// that the session knows. Once the model has other keys, shapes or dtypes, pulls fail as "changed".
// It returns the keys whose loads are too scattered, and if there are any it has done nothing.
func SetReplicaState(id int64, arrays, loads string, strict bool) (string, error) {
	return document(func() (any, error) {
		named, err := parseArrays(arrays)
		if err != nil {
			return nil, err
		}
		all, err := parse[[]rdma.Load](loads)
		if err != nil {
			return nil, err
		}
		asked := false
		loader := func(rdma.Model) ([]rdma.Load, error) {
			if asked {
				return nil, rdma.ErrChanged
			}
			asked = true
			return all, nil
		}
		err = object[*rdma.Replica](id).SetState(rdma.ReplicaState{Arrays: named, Loader: loader, Partial: !strict})
		if scattered, ok := errors.AsType[*replica.ScatteredError](err); ok {
			return scattered.Keys, nil
		}
		return []string{}, err
	})
}

// ReplicaChanged is [rdma.Replica.Changed]. arrays is empty if none has moved.
func ReplicaChanged(id int64, places, arrays string) (int64, error) {
	return nothing(func() error {
		changed, err := parse[[]int](places)
		if err != nil {
			return err
		}
		named, err := parseArrays(arrays)
		if err != nil {
			return err
		}
		if len(named) == 0 {
			named = nil
		}
		return object[*rdma.Replica](id).Changed(changed, named)
	})
}

// ReplicaFollow is [rdma.Replica.Follow].
func ReplicaFollow(id, sessionID int64) (int64, error) {
	return nothing(func() error {
		return object[*rdma.Replica](id).Follow(context.Background(), object[*session](sessionID).ModelSession)
	})
}

// ReplicaVersion returns the one that the state holds, or -1.
func ReplicaVersion(id int64) (int64, error) {
	return number(func() (int64, error) {
		if version, ok := object[*rdma.Replica](id).Version(); ok {
			return version, nil
		}
		return -1, nil
	})
}

// ReplicaGaps returns the keys that are unread, and those that are unwritten.
func ReplicaGaps(id int64) (string, error) {
	return document(func() (any, error) {
		r := object[*rdma.Replica](id)
		return [][]string{append([]string{}, r.Unread()...), append([]string{}, r.Unwritten()...)}, nil
	})
}

// ReplicaServing is [rdma.Replica.Serving].
func ReplicaServing(id int64) (int64, error) {
	return number(func() (int64, error) { return flag(object[*rdma.Replica](id).Serving()), nil })
}

// CheckReplica is [rdma.Replica.StartCheck].
func CheckReplica(ticket int64, timeout float64, id, atLeast int64) (int64, error) {
	return startValued(ticket, func() (*rdma.ModelTransfer, error) {
		return object[*rdma.Replica](id).StartCheck(atLeast, duration(timeout))
	}, func(t *rdma.ModelTransfer) any { return t.Value() })
}

// FillReplica starts a pull, or else a fetch. Its value is the version; that version's
// outlines, or null if it was held already; and warnings.
func FillReplica(ticket int64, timeout float64, id, atLeast int64, pull bool) (int64, error) {
	return number(func() (int64, error) {
		r := object[*rdma.Replica](id)
		start := r.StartFetch
		if pull {
			start = r.StartPull
		}
		t, err := start(atLeast, duration(timeout))
		if err != nil {
			return 0, err
		}
		return issue(ticket, t, sync.OnceValue(func() any {
			var outlines []string
			if all := t.Model().Outlines(); len(all) > 0 {
				outlines = all
			}
			return []any{t.Value(), outlines, append([]string{}, t.Warnings()...)}
		})), nil
	})
}

// ApplyReplica is [rdma.Replica.Apply]. Its value is the version, or -1 if that takes a pull.
func ApplyReplica(ticket int64, timeout float64, id int64) (int64, error) { //nolint:revive // gopy needs every parameter named
	return withReplica(ticket, id, func(r *rdma.Replica) (any, error) {
		version, err := r.Apply(context.Background())
		if errors.Is(err, rdma.ErrNotFetched) {
			return -1, nil
		}
		return version, err
	})
}

// WithdrawReplica is [rdma.Replica.StartWithdraw]. It has no timeout, since its end frees memory.
func WithdrawReplica(ticket int64, timeout float64, id int64) (int64, error) { //nolint:revive // gopy needs every parameter named
	return start(ticket, func() (*rdma.Transfer, error) { return object[*rdma.Replica](id).StartWithdraw(rdma.NoTimeout) })
}

// CloseReplica is [rdma.Replica.Close], with no timeout either.
func CloseReplica(ticket int64, timeout float64, id int64) (int64, error) { //nolint:revive // gopy needs every parameter named
	return withReplica(ticket, id, func(r *rdma.Replica) (any, error) { return nil, r.Close(context.Background()) })
}

func withReplica(ticket, id int64, f func(*rdma.Replica) (any, error)) (int64, error) {
	r, _ := objects.get(id).(*rdma.Replica) // now, since Python may free it once this call has returned
	return inBackground(ticket, func() (any, error) { return f(r) })
}
