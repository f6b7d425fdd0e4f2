package session

import (
	"context"
	"errors"
	"time"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/wire"
)

// renewEvery is how often a reader tells the owner of a snapshot that it is alive.
const renewEvery = 250 * time.Millisecond

// keepAlive renews the reader's places among snapshots until stop is called. If one is lost
// while it reads, v.Context ends with errLostPlace.
func (v *Visits) keepAlive(ctx context.Context) (stop func()) {
	if !v.anySnapshots() {
		return func() {}
	}
	ctx, end := context.WithCancelCause(ctx)
	v.Context = ctx
	for _, one := range v.all {
		if one, ok := one.(*modelVisit); ok && one.snapshots {
			panics.Go(func() { end(v.renew(ctx, one)) })
		}
	}
	return func() { end(nil) }
}

// renew returns errLostPlace, unless ctx ends first.
func (v *Visits) renew(ctx context.Context, one *modelVisit) error {
	ticker := time.NewTicker(renewEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return nil
		}
		reading := v.reading.Load()
		bounded, stop := context.WithTimeout(ctx, renewEvery) // so that a slow reply delays no renewal
		state, err := askState(bounded, one.caller, wire.RenewMethod, wire.AppendValue(nil, one.place))
		stop()
		if reading && (err == nil && !state.Inside || errors.Is(err, link.ErrHungUp)) {
			return errLostPlace
		}
	}
}
