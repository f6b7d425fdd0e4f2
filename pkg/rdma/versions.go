package rdma

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/wire"
)

// NewVersions returns a counter of the updates to some of this process's
// buffers, from zero, which keeps readers apart from those updates. It travels
// and is dropped like any buffer. With [ReadOnly], only this process updates.
// For tensors by name, see [Manager.ExposeModel].
//
// An update waits for the reads in flight, and new reads wait for it. They are
// all let in before the next update, so neither side starves.
func (m *Manager) NewVersions(options ...ExposeOption) (Buffer, error) {
	b, _, err := m.newRank(0, options)
	return b, err
}

func (m *Manager) newRank(version int64, options []ExposeOption) (Buffer, *session.Rank, error) {
	b, versions, err := m.newCounter(options)
	if err != nil {
		return Buffer{}, nil, err
	}
	return b, m.server.Load().models.Add(versions, version), nil
}

// newCounter exposes the word that shows a rank's version.
func (m *Manager) newCounter(options []ExposeOption) (Buffer, *region.Region, error) {
	b, err := m.Expose(counter.NewWord(), append([]ExposeOption{Immutable()}, options...)...)
	if err != nil {
		return Buffer{}, nil, err
	}
	versions := m.server.Load().regions.Find(b.handle.ID)
	if versions == nil {
		return Buffer{}, nil, fault.ErrClosed
	}
	b.handle.AnnounceModelService()
	return b, versions, nil
}

// Update is an owner's change to the buffers that some versions count.
type Update struct {
	// Ready ends when the buffers may be changed.
	Ready *Transfer

	manager   *Manager
	owner     *wire.Owner
	place     *gate.Place
	snapshots *session.SnapshotUpdate // nil unless the model serves them
}

// StartUpdate asks for an update. Readers that are still reading after the
// timeout start again. The update has to be ended, whatever comes of Ready.
func (m *Manager) StartUpdate(versions Buffer, timeout time.Duration) (*Update, error) {
	return m.startUpdate(versions, gate.Update{}, timeout)
}

func (m *Manager) startUpdate(versions Buffer, update gate.Update, timeout time.Duration) (*Update, error) {
	if !m.Owns(versions) {
		return nil, invalid("only the owner %s can update in place", versions.Owner())
	}
	// Allow a second beyond the timeout for evicting readers.
	t, err := m.newTransfer(1, timeout+min(time.Second, NoTimeout-timeout))
	if err != nil {
		return nil, err
	}
	owner, rank := versions.handle.Owner, m.server.Load().models.Find(&versions.handle.Range)
	if rank == nil {
		t.core.Conclude("update", owner, wire.Unknown.Err())
		return &Update{Ready: t, manager: m, owner: owner}, nil
	}
	place := rank.Gate.Write(update)
	u, quiet := &Update{Ready: t, manager: m, owner: owner, place: place}, place.Settled()
	if rank.Snapshots != nil {
		u.snapshots = rank.Snapshots.Update(place)
		quiet = u.snapshots.Quiet
	}
	outcome := func(cause error) error {
		switch state := place.State(); {
		case rank.Gate.Closed():
			return wire.Unknown.Err()
		case !state.Inside:
			return fault.Errorf(fault.KindOf(cause), "%w: another update has not ended", cause)
		case !isClosed(quiet):
			return fault.Errorf(fault.KindOf(cause), "%w: a snapshot is still being made", cause)
		case update.Numbered && update.Version <= state.Committed.Version:
			return invalid("the version has to rise, but %d would follow %d", update.Version, state.Committed.Version)
		}
		return nil
	}
	if isClosed(place.Settled()) && isClosed(quiet) {
		t.core.Conclude("update", owner, outcome(nil))
	} else {
		t.core.Perform("update", owner, func(ctx context.Context) (int64, error) {
			session.Await(ctx, place, timeout)
			await(ctx, quiet)
			return 0, outcome(context.Cause(ctx))
		})
	}
	return u, nil
}

// Begin says, once Ready has succeeded, that the buffers are about to change.
func (u *Update) Begin() {
	if u.snapshots != nil {
		u.snapshots.Begin()
	} else if u.place != nil {
		u.place.Start()
	}
}

// End ends the update. If it has begun and is complete, the version goes up by
// one, or to the update's own. If it has begun and is not, reads wait for the next that is.
//
// A model that serves snapshots goes on serving its last copy instead. There, a complete
// update is [Update.Commit], whose failure End can only log.
func (u *Update) End(complete bool) {
	u.Ready.Cancel()
	switch {
	case u.place == nil:
	case u.snapshots != nil && complete:
		if err := u.snapshots.Publish()(context.Background()); err != nil {
			u.manager.log(slog.LevelWarn, "%v", err)
		}
	case u.snapshots != nil:
		u.snapshots.Abandon()
	case complete:
		u.place.Commit(0)
	default:
		u.place.Leave()
	}
}

// Commit ends a complete update. If the model serves snapshots and a copy is free, it returns
// once that has been made. If that fails, or ctx ends first, the update has failed.
func (u *Update) Commit(ctx context.Context) error {
	defer u.End(false) // unless it has started
	return run(ctx, u.StartCommit)
}

// StartCommit is [Update.Commit] without the wait. After an error, the update has yet to be ended.
func (u *Update) StartCommit() (*Transfer, error) {
	t, err := u.manager.newTransfer(1, NoTimeout)
	if err != nil {
		return nil, err
	}
	if u.snapshots == nil {
		u.End(true)
		t.core.Conclude("update", u.owner, nil)
		return t, nil
	}
	u.Ready.Cancel()
	wait := u.snapshots.Publish()
	t.core.Perform("update", u.owner, func(ctx context.Context) (int64, error) { return 0, wait(ctx) })
	return t, nil
}

// ReadVersion runs the action, as often as it takes, while all the versions
// stand at one step of training, whose number it returns. The action is of reads.
func (a *Action) ReadVersion(ctx context.Context, versions ...Buffer) (int64, error) {
	return value(ctx, func() (*Transfer, error) { return a.StartReadVersion(NoTimeout, versions...) })
}

// WriteVersion runs the action as an update, and returns the new version.
func (a *Action) WriteVersion(ctx context.Context, versions ...Buffer) (int64, error) {
	return value(ctx, func() (*Transfer, error) { return a.StartWriteVersion(NoTimeout, versions...) })
}

// StartReadVersion is [Action.ReadVersion] as a transfer, whose Value is the result.
func (a *Action) StartReadVersion(timeout time.Duration, versions ...Buffer) (*Transfer, error) {
	return a.startVersioned("read", timeout, versions, func(ctx context.Context, gates []session.Gate, deadline time.Time) (int64, error) {
		return session.Read(ctx, gates, deadline, func(*session.Visits) error { return a.runAfresh(ctx) })
	})
}

// StartWriteVersion is [Action.WriteVersion] as a transfer, whose Value is the result.
func (a *Action) StartWriteVersion(timeout time.Duration, versions ...Buffer) (*Transfer, error) {
	return a.startVersioned("write", timeout, versions, func(ctx context.Context, gates []session.Gate, deadline time.Time) (int64, error) {
		return session.Write(ctx, gates, deadline, a.runAfresh)
	})
}

// runAfresh is runAsStep for a step that is all of its transfer's work, and may be repeated.
func (a *Action) runAfresh(ctx context.Context) error {
	transfer.From(ctx).Progress().Expect(a.Size())
	return a.runAsStep(ctx)
}

func (a *Action) startVersioned(operation string, timeout time.Duration, versions []Buffer,
	f func(context.Context, []session.Gate, time.Time) (int64, error),
) (*Transfer, error) {
	if len(versions) == 0 || slices.ContainsFunc(versions, func(b Buffer) bool { return b.handle.Owner == nil }) {
		return nil, errZeroBuffer
	}
	a.mu.Lock()
	notifies := !a.messages.Empty()
	a.mu.Unlock()
	if notifies {
		return nil, invalid("an action with a message cannot %s a version, since it may run more than once: notify in another", operation)
	}
	var gates []session.Gate
	var subject transfer.Subject
	seen := map[wire.Range]bool{}
	for _, b := range versions {
		if !seen[b.handle.Range] {
			seen[b.handle.Range] = true
			subject.Add(operation, b.handle.Owner)
			gates = append(gates, session.Gate{Client: a.manager.link(b.handle.Owner).models, Versions: &b.handle})
		}
	}
	return a.startGated(subject, a.Size(), timeout, func(ctx context.Context, deadline time.Time) (int64, error) {
		return f(ctx, gates, deadline)
	})
}

// startGated starts f, which enters gates, once the GPU work that the action waits for has ended.
func (a *Action) startGated(subject transfer.Subject, size int64, timeout time.Duration,
	f func(ctx context.Context, deadline time.Time) (version int64, _ error),
) (*Transfer, error) {
	deadline := deadlineAfter(timeout)
	a.mu.Lock()
	marks := a.pendingMarks()
	a.mu.Unlock()
	return a.manager.performAs(subject, size, timeout, func(ctx context.Context) (int64, error) {
		awaitMarks(ctx, marks) // before entering the gates, so that nobody waits for this
		return f(ctx, deadline)
	})
}

// deadlineAfter returns when the owners may put a holder out, or zero for never.
func deadlineAfter(timeout time.Duration) time.Time {
	if timeout >= NoTimeout/2 {
		return time.Time{}
	}
	return time.Now().Add(timeout + deadlineSlack)
}

// deadlineSlack lets a holder that is running time out by itself, before an owner puts it out.
const deadlineSlack = 100 * time.Millisecond
