package rdma

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/replica"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/transfer"
)

// ErrNotFetched is the failure of [Replica.Apply] if the state has changed in a way that what was fetched cannot mend.
var ErrNotFetched = replica.ErrNotFetched

// Load fills some of a replica's array from one of the model's tensors.
type Load struct {
	Key    string // the model's
	Target int    // the array's place in the state
	// Part is nil if the array is that tensor, or the box of it that it says.
	Part *LoadPart
}

// LoadPart is a strided copy. Its dtypes are all the same, or are all among float64, float32, float16 and bfloat16.
type LoadPart struct {
	// Offset and Strides are in elements of the model's tensor, taken as row-major. The shape is To's.
	Offset  int64
	Strides []int64
	Via     string // a dtype that the values are cast to on their way, or empty
	To      Layout // within the array's Data, with no Index
	DType   string // of To
	// ByCaller marks elements that the caller writes itself, so that they do not count as
	// unwritten. Nothing is copied for it.
	ByCaller bool
}

// ReplicaState is what a replica fills, and how.
type ReplicaState struct {
	// Arrays have to stay in memory while the replica uses them: until [Replica.Close], or
	// from a pull, fetch or apply until [Replica.StartWithdraw] has ended.
	Arrays []Named[Array]
	// Rename, if not nil, turns a key of the model's into one of ours, or leaves it out.
	Rename func(key string) (_ string, wanted bool)
	// Loader, if not nil, takes the place of matching keys. Where its loads overlap, the later
	// wins. It is asked again if the model comes to have other keys, shapes or dtypes.
	Loader func(Model) ([]Load, error)
	// Partial allows arrays that are not wholly filled, which are otherwise refused.
	Partial bool
}

// ReplicaOptions adjust [ModelSession.NewReplica].
type ReplicaOptions struct {
	// Private keeps it from sharing with other replicas, in either direction.
	Private bool
	// Find, if not nil, is asked for the model whenever an owner has gone.
	Find func(context.Context) (Model, error)
}

// Replica is a reader that stays: it plans once, knows which version it holds, and helps other
// replicas. From owners with snapshots, replicas take the same bytes from each other, and only
// those that have changed. It is safe for concurrent use, and is the same as Python's Replica.
type Replica struct {
	manager *Manager
	core    *replica.Replica
	find    func(context.Context) (Model, error)
	lost    atomic.Bool // the last pull or fetch has failed, perhaps since an owner is gone without a word
}

// NewReplica plans, and connects nothing yet. Floating-point dtypes that differ are cast. The error
// lists every mismatch by key. A replica has to be closed.
func (s *ModelSession) NewReplica(state ReplicaState, options ReplicaOptions) (*Replica, error) {
	r := &Replica{manager: s.manager, core: replica.New(replicaHost{holder{manager: s.manager}}, s.model, !options.Private), find: options.Find}
	if err := r.SetState(state); err != nil {
		return nil, err
	}
	return r, nil
}

// SetState plans for another state, which holds no version. It waits for a pull or fetch to end.
func (r *Replica) SetState(state ReplicaState) error {
	tensors := replicaTensors(state.Arrays)
	if state.Loader == nil {
		return r.core.SetState(tensors, replica.ByKey(tensors, state.Rename), !state.Partial)
	}
	if state.Rename != nil {
		return invalid("a Loader is given the model's own keys, so it cannot have a Rename too")
	}
	return r.core.SetState(tensors, func(view *session.View) ([]replica.Load, error) {
		given, err := state.Loader(modelOf(view))
		loads := make([]replica.Load, len(given))
		for i, load := range given {
			loads[i] = replica.Load{Key: load.Key, Target: load.Target}
			if p := load.Part; p != nil {
				from := shard.Flat{Offset: p.Offset, Shape: p.To.Shape, Strides: p.Strides}
				loads[i].Part = &replica.Part{From: from, Via: p.Via, To: shard.Layout(p.To), DType: p.DType, ByCaller: p.ByCaller}
			}
		}
		return loads, err
	}, !state.Partial)
}

func replicaTensors(arrays []Named[Array]) []replica.Tensor {
	tensors := make([]replica.Tensor, len(arrays))
	for i := range arrays {
		a := &arrays[i].Value
		tensors[i] = replica.Tensor{Key: arrays[i].Key, Local: *a.local(), Memory: session.Memory{Bytes: a.Data, Backing: a.Backing.backing}}
	}
	return tensors
}

// Changed says that the arrays at those places no longer hold what was put there, so that the
// next pull reads them again. If arrays is not nil, it is the same state as it lies now, and
// those that have moved count as changed too. It waits for a pull or fetch to end.
func (r *Replica) Changed(places []int, arrays []Named[Array]) error {
	if arrays == nil {
		return r.core.Changed(places, nil)
	}
	return r.core.Changed(places, replicaTensors(arrays))
}

// Follow takes later versions from another session's model. The same number from other owners is another version.
func (r *Replica) Follow(ctx context.Context, s *ModelSession) error {
	return r.core.Follow(ctx, s.model)
}

// Version returns the one that the state holds. There is none until a pull has succeeded,
// during one that writes, after one that has failed midway, and after [Replica.Changed].
func (r *Replica) Version() (version int64, ok bool) { return r.core.Version() }

// Unread returns the model's keys that the replica does not use.
func (r *Replica) Unread() []string {
	unread, _ := r.core.Gaps()
	return unread
}

// Unwritten returns the keys of the arrays that are not wholly filled.
func (r *Replica) Unwritten() []string {
	_, unwritten := r.core.Gaps()
	return unwritten
}

// Pull waits for version atLeast or a later one, fills the state with the newest, and returns its
// number. If the state holds that already, it takes one round trip.
func (r *Replica) Pull(ctx context.Context, atLeast int64) (int64, error) {
	return r.run(ctx, atLeast, r.StartPull)
}

// Fetch is [Replica.Pull] into spare memory on the host, while the state stays in use.
func (r *Replica) Fetch(ctx context.Context, atLeast int64) (int64, error) {
	return r.run(ctx, atLeast, r.StartFetch)
}

// Apply puts in place what the last fetch has found, and returns its version.
func (r *Replica) Apply(ctx context.Context) (int64, error) { return r.core.Apply(ctx) }

func (r *Replica) run(ctx context.Context, atLeast int64, start func(int64, time.Duration) (*ModelTransfer, error)) (int64, error) {
	return r.manager.runModel(ctx, func(timeout time.Duration) (*ModelTransfer, error) { return start(atLeast, timeout) })
}

// StartPull is [Replica.Pull] without the wait. The transfer's Model is zero if the version was held already.
func (r *Replica) StartPull(atLeast int64, timeout time.Duration) (*ModelTransfer, error) {
	return r.start("pull", atLeast, timeout, r.core.Pull)
}

// StartFetch is [Replica.Fetch] without the wait.
func (r *Replica) StartFetch(atLeast int64, timeout time.Duration) (*ModelTransfer, error) {
	return r.start("fetch", atLeast, timeout, r.core.Fetch)
}

// StartCheck is [Replica.StartPull] that touches no memory. Its Value is the version if the state holds the newest, and otherwise -1.
func (r *Replica) StartCheck(atLeast int64, timeout time.Duration) (*ModelTransfer, error) {
	return r.start("pull", atLeast, timeout, r.core.Check)
}

func (r *Replica) start(operation string, atLeast int64, timeout time.Duration,
	bring func(context.Context, time.Time) (session.Result, error),
) (t *ModelTransfer, err error) {
	t = new(ModelTransfer)
	deadline := deadlineAfter(timeout)
	attempt := func(ctx context.Context) (err error) {
		for {
			s := ModelSession{r.manager, r.core.Model()}
			if !r.core.HasReached(atLeast) {
				defer r.core.Awaiting(atLeast)()
				if _, err := step(ctx, func() (*Transfer, error) { return s.StartWait(atLeast, NoTimeout) }); err != nil {
					return err
				}
			}
			earlier := t.result.Warnings
			t.result, err = bring(ctx, deadline)
			t.result.Warnings = slices.Concat(earlier, t.result.Warnings)
			// While it waited its turn, the replica may have turned to owners that are further back.
			if err != nil || t.result.Version >= atLeast || r.core.Model() == s.model {
				return err
			}
		}
	}
	t.Transfer, err = r.manager.performAs(onAllRanks(operation, r.core.Model()), 0, timeout, func(ctx context.Context) (int64, error) {
		defer r.core.OnClose(transfer.From(ctx).Abort)()
		err := r.withOwners(ctx, attempt)
		return t.result.Version, err
	})
	if err != nil {
		return nil, err
	}
	return t, nil
}

// withOwners makes an attempt, and another with new owners whenever one has gone.
func (r *Replica) withOwners(ctx context.Context, attempt func(context.Context) error) error {
	for backoff := new(link.Backoff); ; {
		if err := backoff.Wait(ctx); err != nil {
			return err
		}
		if r.find != nil && r.lost.Load() {
			if err := r.findOwners(ctx); err != nil {
				return err
			}
		}
		err := attempt(ctx)
		r.lost.Store(err != nil)
		if r.find == nil || !errors.Is(err, ErrUnreachable) && !errors.Is(err, ErrDropped) {
			return err
		}
		r.manager.log(slog.LevelInfo, "a replica looks for its model again: %v", err)
	}
}

func (r *Replica) findOwners(ctx context.Context) error {
	model, err := r.find(ctx)
	if err != nil {
		return err
	}
	s, err := r.manager.OpenModel(model)
	if err != nil {
		return err
	}
	return r.Follow(ctx, s)
}

// Serving reports whether other replicas may be reading the state, though no pull is under way.
func (r *Replica) Serving() bool { return r.core.Serving() }

// StartWithdraw stops serving the state until the next pull. It ends once no other replica can be
// reading that, or any arrays that it has had before. It fails while a pull, fetch or apply is under way.
func (r *Replica) StartWithdraw(timeout time.Duration) (*Transfer, error) {
	if !r.core.Withdraw() {
		return nil, invalid("the replica's state is in use by a pull, a fetch or an apply")
	}
	owner := r.core.Model().Latest().Ranks[0].Versions.Owner
	return r.manager.perform("withdraw", owner, timeout, func(ctx context.Context) (int64, error) { return 0, r.core.AwaitReleases(ctx) })
}

// Close ends any pull or fetch, stops serving, and frees the spare memory. Unless ctx ends
// first, no array is in use when it returns. It can be called again.
func (r *Replica) Close(ctx context.Context) error { return r.core.Close(ctx) }
