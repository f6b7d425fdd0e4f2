package session

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/wire"
)

// Gate names one rank's gate, and the session that reaches it.
type Gate struct {
	Client   *Client
	Versions *wire.Handle
}

// Visits is a holder's places at all of a model's gates.
type Visits struct {
	gates    []Gate
	deadline time.Time // zero for none
	all      []visit
	aim      gate.Aim
	reading  atomic.Bool // set once a reader is inside every gate
	// States has what each gate last said.
	States []wire.GateState
	// Snapshots has, while a reader is inside every gate, the copy that it has been let into at
	// each. That is the zero value for a rank that serves its tensors themselves.
	Snapshots []wire.Snapshot
	// Context is for the work of a reader that is inside. It also ends if the reader is put out of a snapshot.
	Context context.Context
}

func visitAll(ctx context.Context, gates []Gate, deadline time.Time) (*Visits, error) {
	v := &Visits{gates: gates, deadline: deadline, all: make([]visit, len(gates)), States: make([]wire.GateState, len(gates))}
	v.Snapshots, v.Context = make([]wire.Snapshot, len(gates)), ctx
	return v, v.each(ctx, func(ctx context.Context, i int) (err error) {
		v.all[i], err = gates[i].Client.visit(ctx, gates[i].Versions)
		return err
	})
}

func (v *Visits) each(ctx context.Context, f func(ctx context.Context, i int) error) error {
	return inParallel(ctx, len(v.gates), len(v.gates), f)
}

// ask has each visit do something that yields the state of its gate.
func (v *Visits) ask(ctx context.Context, f func(ctx context.Context, i int) (wire.GateState, error)) error {
	return v.each(ctx, func(ctx context.Context, i int) error {
		state, err := f(ctx, i)
		if err == nil {
			v.States[i] = state
		}
		return err
	})
}

func (v *Visits) abandon() {
	for _, one := range v.all {
		if one != nil {
			one.abandon()
		}
	}
}

func (v *Visits) allInside() bool {
	return !slices.ContainsFunc(v.States, func(s wire.GateState) bool { return !s.Inside })
}

func (v *Visits) anySnapshots() bool {
	return slices.ContainsFunc(v.gates, func(g Gate) bool { return g.Versions.HasSnapshots() })
}

// holdsUpATrainer reports whether the reader is inside a gate whose updates wait for it.
func (v *Visits) holdsUpATrainer() bool {
	for i, s := range v.States {
		if s.Inside && !v.gates[i].Versions.HasSnapshots() {
			return true
		}
	}
	return false
}

// request returns an Enter that carries the holder's deadline.
func (v *Visits) request(wait time.Duration) wire.Enter {
	request := wire.Enter{Wait: int64(wait)}
	if !v.deadline.IsZero() {
		request.Deadline = int64(max(time.Until(v.deadline), 1))
	}
	return request
}

// Read calls read, as often as it takes, while it is inside every gate at one step of
// training. It returns that step's version.
func Read(ctx context.Context, gates []Gate, deadline time.Time, read func(*Visits) error) (int64, error) {
	return retry(ctx, func() (int64, error) {
		v, err := visitAll(ctx, gates, deadline)
		defer v.abandon()
		if err != nil {
			return 0, err
		}
		defer v.keepAlive(ctx)()
		if err := v.enterTogether(ctx); err != nil {
			return 0, v.explain(err)
		}
		v.startReading()
		version, failure := gate.Version(v.States), read(v)
		if ctx.Err() == nil && v.Context.Err() != nil {
			return 0, errLostPlace
		}
		late := ctx.Err() != nil // too late to ask whether it was put out, and so met an update's work
		if late && (errors.Is(failure, fault.Dropped) || errors.Is(failure, fault.Invalid)) {
			return 0, context.Cause(ctx)
		}
		if failure != nil && (late || fault.KindOf(failure) == fault.Unreachable) {
			return 0, failure
		}
		// A reader that was put out may have read parts of two steps. Or it may have failed
		// only because it met an update's work: a tensor that had moved, or half a new table.
		if err := v.ask(ctx, func(ctx context.Context, i int) (wire.GateState, error) { return v.all[i].exit(ctx, 0) }); err != nil {
			return 0, err
		}
		if !v.allInside() {
			return 0, errLostPlace
		}
		return version, failure
	})
}

func (v *Visits) startReading() {
	for i, one := range v.all {
		if one, ok := one.(*modelVisit); ok {
			v.Snapshots[i] = one.pinned.Snapshot(v.gates[i].Versions.Owner)
		}
	}
	v.reading.Store(true)
}

const (
	// round is how long a reader waits at the gates before it compares them again.
	round = 200 * time.Millisecond
	// maxRounds is the most rounds that it stays inside some gates while it waits at others.
	maxRounds = 10
	// longWait is how long it waits at one gate while it is inside none.
	longWait = time.Second
	// firstLag is how late an owner's reply may be before the reader lets go of the other
	// ranks. It doubles each time, for owners that are only slow.
	firstLag = 500 * time.Millisecond
)

var (
	errSilent = errors.New("an owner has not replied")
	// errLetIn ends a round early. A reader that sat in a snapshot which the other ranks have
	// passed would keep that copy from those who can use it.
	errLetIn = errors.New("a gate has let the reader in")
)

// enterTogether returns once the reader is inside every gate, and the ranks agree.
//
// Ranks that train together wait for each other inside their updates. So a reader that
// is inside one gate and waits at another may be holding up both. It does that only
// briefly, and otherwise leaves them all and waits for the rank that is behind. A place
// among snapshots holds up no trainer, so it keeps those.
func (v *Visits) enterTogether(ctx context.Context) error {
	for rounds, lag := 1, firstLag; ; {
		agreed, err := v.gather(ctx, rounds, lag)
		if errors.Is(err, errSilent) {
			if err := v.leave(ctx, func(int) bool { return true }); err != nil { // which returns once that owner replies
				return err
			}
			lag *= 2
			continue
		}
		if agreed || err != nil {
			return err
		}
		behind := slices.IndexFunc(v.States, func(s wire.GateState) bool { return !s.Inside })
		if err := v.leave(ctx, func(i int) bool { return i != behind && !v.gates[i].Versions.HasSnapshots() }); err != nil {
			return err
		}
		request := v.request(longWait)
		request.Least = v.aim.Target
		state, err := v.all[behind].enter(ctx, request)
		if err != nil {
			return err
		}
		// Ranks that do move on, but out of step, need a longer wait to be caught together.
		if v.States[behind] = state; state.Inside {
			rounds = min(2*rounds+1, maxRounds)
		} else {
			rounds = 0
		}
	}
}

func (v *Visits) leave(ctx context.Context, which func(i int) bool) error {
	return v.each(ctx, func(ctx context.Context, i int) (err error) {
		if which(i) {
			_, err = v.all[i].exit(ctx, 0)
			v.States[i].Inside = false
		}
		return err
	})
}

// askWithin is ask, which fails with errSilent after the limit if there are other ranks to hold up.
func (v *Visits) askWithin(ctx context.Context, limit time.Duration, f func(ctx context.Context, i int) (wire.GateState, error)) error {
	if len(v.gates) == 1 {
		return v.ask(ctx, f)
	}
	bounded, stop := context.WithTimeoutCause(ctx, limit, errSilent)
	defer stop()
	err := v.ask(bounded, f)
	if err != nil && ctx.Err() == nil && bounded.Err() != nil {
		return errSilent
	}
	return err
}

// gather queues at every gate for the target, which it moves to the newest step that any
// rank has or is about to have. It gives up after some rounds of being inside only some.
func (v *Visits) gather(ctx context.Context, rounds int, lag time.Duration) (agreed bool, err error) {
	haveMarks := !slices.ContainsFunc(v.gates, func(g Gate) bool { return !g.Versions.HasModelService() })
	for wait, keep := time.Duration(0), false; ; {
		if len(v.gates) == 1 {
			wait = time.Minute
		}
		err := v.askWithin(ctx, wait+lag, func(ctx context.Context, i int) (wire.GateState, error) {
			if keep && v.States[i].Inside {
				return v.States[i], nil
			}
			request := v.request(wait)
			request.Least = v.aim.Target
			state, err := v.all[i].enter(ctx, request)
			if err == nil && state.Inside && wait > 0 && len(v.gates) > 1 && v.gates[i].Versions.HasSnapshots() {
				err = errLetIn
			}
			return state, err
		})
		if errors.Is(err, errLetIn) {
			if wait = 0; v.holdsUpATrainer() {
				rounds++ // the one that was cut short does not count
			}
			continue
		}
		if err != nil {
			return false, err
		}
		newest, agreed := gate.Target(v.States, haveMarks)
		switch {
		case agreed:
			return true, nil
		case len(v.gates) > 1 && v.moveTarget(newest, wait > 0):
			wait, keep = 0, false
			continue
		case v.allInside(): // correct owners agree once all have let the reader in at one target
			return false, fmt.Errorf("%w: a gate let a reader in too early", wire.ErrProtocol)
		case v.holdsUpATrainer():
			if rounds--; rounds < 0 {
				return false, nil
			}
		}
		wait, keep = round, true
	}
}

// moveTarget follows the newest step that any rank has or is about to have, and reports whether the target has changed.
func (v *Visits) moveTarget(newest wire.Stamp, waited bool) bool {
	old := v.aim.Target
	if v.anySnapshots() {
		v.aim.Adjust(newest, slices.ContainsFunc(v.States, func(s wire.GateState) bool { return s.Inside }), waited)
	} else {
		v.aim.Target = newest
	}
	return v.aim.Target != old
}

// maxNamed is how many ranks an error names at each version.
const maxNamed = 3

// explain adds to a timeout why there was nothing to read.
func (v *Visits) explain(err error) error {
	if fault.KindOf(err) != fault.Timeout {
		return err
	}
	var order []string
	ranks := map[string][]string{}
	for i, s := range v.States {
		where := fmt.Sprintf("version %d", s.Committed.Version)
		if s.Committed.Missed > 0 {
			where += fmt.Sprintf(" after %d failed updates", s.Committed.Missed)
		}
		switch versions := v.gates[i].Versions; {
		case !versions.HasModelService():
			where = fmt.Sprintf("or about to have version %d", s.Next.Version)
		case s.Next == s.Committed:
		case versions.HasSnapshots():
			where += ", with a later one waiting for a free snapshot"
		default:
			where += ", with an update under way or failed"
		}
		if ranks[where] == nil {
			order = append(order, where)
		}
		ranks[where] = append(ranks[where], fmt.Sprintf("rank %d (%s)", i, v.gates[i].Versions.Owner))
	}
	if len(v.States) == 1 && v.anySnapshots() {
		return fault.Errorf(fault.Timeout, "%w with no version to read: the newest is not in a snapshot yet, "+
			"since others are still reading, or it is being copied or could not be", err)
	}
	if len(v.States) == 1 {
		return fault.Errorf(fault.Timeout, "%w with no version to read: an update is under way or has failed", err)
	}
	var groups []string
	for _, where := range order[:min(len(order), 2*maxNamed)] {
		names := ranks[where]
		if len(names) > maxNamed {
			names = append(names[:maxNamed], fmt.Sprintf("%d more", len(names)-maxNamed))
		}
		groups = append(groups, strings.Join(names, ", ")+" at "+where)
	}
	return fault.Errorf(fault.Timeout, "%w with no version to read, since the ranks do not agree on one: %s", err, strings.Join(groups, "; "))
}
