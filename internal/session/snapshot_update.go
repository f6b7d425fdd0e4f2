package session

import (
	"context"

	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/wire"
)

// SnapshotUpdate is an update of a rank that serves snapshots. It has to be ended, by Publish or Abandon.
type SnapshotUpdate struct {
	// Quiet is closed once no copy is being made from the live tensors.
	Quiet <-chan struct{}

	snapshots *Snapshots
	place     *gate.Place

	// Guarded by snapshots.mu.
	begun, ending bool
}

// Update takes over a writer's place at the rank's gate, and stops copying in the background.
func (s *Snapshots) Update(place *gate.Place) *SnapshotUpdate {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.updates++
	f := s.filling
	if f == nil {
		quiet := make(chan struct{})
		close(quiet)
		return &SnapshotUpdate{Quiet: quiet, snapshots: s, place: place}
	}
	// One that overwrites what was being served has to finish, or a failure of this update would leave nothing.
	if f.update == nil && s.shelf.Serving() {
		f.abort(errSuperseded)
	}
	return &SnapshotUpdate{Quiet: f.done, snapshots: s, place: place}
}

// Begin says that the live tensors are about to change. It does nothing unless the place is inside, and all is quiet.
func (u *SnapshotUpdate) Begin() {
	s := u.snapshots
	s.mu.Lock()
	defer s.mu.Unlock()
	if !u.ending && s.filling == nil && u.place.Start() {
		u.begun, s.updating = true, true
		s.shelf.Begin(u.place.Outcome())
	}
}

// Abandon ends the update as a failure, unless it is ending already.
func (u *SnapshotUpdate) Abandon() { u.finish(false) }

// Publish commits the update, and starts copying it if a copy is free. wait returns once that
// has been made. If that fails, or its ctx ends first, so does the update.
func (u *SnapshotUpdate) Publish() (wait func(ctx context.Context) error) {
	if f := u.finish(true); f != nil {
		return f.wait
	}
	return func(context.Context) error {
		if u.snapshots.rank.Gate.Closed() {
			return wire.Unknown.Err()
		}
		return nil
	}
}

func (u *SnapshotUpdate) finish(complete bool) (f *filling) {
	s := u.snapshots
	s.mu.Lock()
	defer s.mu.Unlock()
	if u.ending {
		return nil
	}
	u.ending = true
	switch {
	case !u.begun:
	case complete:
		s.updating = false
		s.shelf.Commit()
		f = s.startFill(u)
	default:
		s.updating = false
		s.shelf.Fail()
	}
	if f == nil {
		u.end(complete)
	}
	s.advance()
	return f
}

// end lets the next update in. The caller holds snapshots.mu.
func (u *SnapshotUpdate) end(succeeded bool) {
	u.snapshots.updates--
	if succeeded {
		u.place.Commit(0)
	} else {
		u.place.Leave()
	}
}
