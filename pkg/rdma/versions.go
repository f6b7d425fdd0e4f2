package rdma

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"time"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/wire"
)

// NewVersions returns a counter of the updates to some of this process's
// buffers, from zero, which keeps readers apart from those updates. It travels
// and is dropped like any buffer. With [ReadOnly], only this process updates.
//
// An update waits for the reads in flight, and new reads wait for it. They are
// all let in before the next update, so neither side starves.
func (m *Manager) NewVersions(options ...ExposeOption) (Buffer, error) {
	b, err := m.Expose(counter.NewWord(), append([]ExposeOption{Immutable()}, options...)...)
	if err == nil {
		s := m.server.Load()
		if r := s.regions.Find(b.handle.ID); r != nil {
			s.counters.AddGate(r)
		}
	}
	return b, err
}

// Update is an owner's change to the buffers that some versions count.
type Update struct {
	// Ready ends when the buffers may be changed.
	Ready *Transfer
	turn  *counter.Turn
}

// StartUpdate asks for an update. Readers that are still reading after the
// timeout start again. The update has to be ended, whatever comes of Ready.
func (m *Manager) StartUpdate(versions Buffer, timeout time.Duration) (*Update, error) {
	if !m.Owns(versions) {
		return nil, invalid("only the owner %s can update in place", versions.Owner())
	}
	// Putting the readers out comes first. Past that, it is another update that is in the way.
	t, err := m.newTransfer(1, timeout+min(time.Second, NoTimeout-timeout))
	if err != nil {
		return nil, err
	}
	turn, _, status := m.server.Load().counters.Request(&versions.handle.Range, true, 0)
	if turn == nil {
		t.conclude("update", versions.handle.Owner, status.Err())
		return &Update{Ready: t}, nil
	}
	t.perform("update", versions.handle.Owner, func(ctx context.Context) error {
		if standing, status := turn.Await(ctx, timeout); status != wire.OK || standing.Inside {
			return status.Err()
		}
		return fault.Errorf(fault.KindOf(context.Cause(ctx)), "%w: another update has not ended", context.Cause(ctx))
	})
	return &Update{t, turn}, nil
}

// Begin says, once Ready has succeeded, that the buffers are about to change.
func (u *Update) Begin() {
	if u.turn != nil {
		u.turn.Begin()
	}
}

// End ends the update. If it has begun and is complete, the version goes up by
// one. If it has begun and is not, reads wait for the next that is.
func (u *Update) End(complete bool) {
	u.Ready.Cancel()
	if u.turn != nil {
		u.turn.Leave(complete)
	}
}

// ReadVersion runs the action, as often as it takes, while all the versions
// stand at one number, which it returns. The action is of reads.
func (a *Action) ReadVersion(ctx context.Context, versions ...Buffer) (int64, error) {
	return value(ctx, func() (*Transfer, error) { return a.StartReadVersion(NoTimeout, versions...) })
}

// WriteVersion runs the action as an update, and returns the new version.
func (a *Action) WriteVersion(ctx context.Context, versions ...Buffer) (int64, error) {
	return value(ctx, func() (*Transfer, error) { return a.StartWriteVersion(NoTimeout, versions...) })
}

// StartReadVersion is [Action.ReadVersion] as a transfer, whose Value is the result.
func (a *Action) StartReadVersion(timeout time.Duration, versions ...Buffer) (*Transfer, error) {
	return a.startVersioned("read", timeout, versions, func(ctx context.Context, gates []counter.Gate) (int64, error) {
		entered := false
		version, err := counter.Read(ctx, gates, func(ctx context.Context) error {
			entered = true
			return a.runInner(ctx)
		})
		if fault.KindOf(err) == fault.Timeout && !entered {
			err = fault.Errorf(fault.Timeout, "%w with no version to read: an update is under way or has failed, or the owners' versions differ", err)
		}
		return version, err
	})
}

// StartWriteVersion is [Action.WriteVersion] as a transfer, whose Value is the result.
func (a *Action) StartWriteVersion(timeout time.Duration, versions ...Buffer) (*Transfer, error) {
	return a.startVersioned("write", timeout, versions, func(ctx context.Context, gates []counter.Gate) (int64, error) {
		return counter.Write(ctx, gates, min(timeout/2, 30*time.Second), a.runInner)
	})
}

func (a *Action) startVersioned(operation string, timeout time.Duration, versions []Buffer, f func(context.Context, []counter.Gate) (int64, error)) (*Transfer, error) {
	if len(versions) == 0 || slices.ContainsFunc(versions, func(b Buffer) bool { return b.handle.Owner == nil }) {
		return nil, errZeroBuffer
	}
	var gates []counter.Gate
	for _, b := range versions {
		gates = append(gates, counter.Gate{Peer: a.manager.peer(b.handle.Owner).Peer, Counter: b.handle.Range})
	}
	slices.SortFunc(gates, func(a, b counter.Gate) int {
		return cmp.Or(bytes.Compare(a.Peer.Owner.Instance[:], b.Peer.Owner.Instance[:]), cmp.Compare(a.Counter.ID, b.Counter.ID))
	})
	t, err := a.manager.newTransfer(1, timeout)
	if err != nil {
		return nil, err
	}
	a.mu.Lock()
	marks := a.pendingMarks()
	a.mu.Unlock()
	t.perform(operation, versions[0].handle.Owner, func(ctx context.Context) (err error) {
		t.awaitMarks(ctx, marks) // outside the gates, where that keeps nobody waiting
		t.value, err = f(ctx, slices.Compact(gates))
		t.routes.Store(a.lastRoutes.Load())
		return err
	})
	return t, nil
}
