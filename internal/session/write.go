package session

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/wire"
)

// ErrUnconfirmed is the failure of an update whose stream was lost at the very end.
var ErrUnconfirmed = fault.Errorf(fault.Unreachable, "lost touch with an owner as the update ended: it may or may not have counted")

// maxPatience is the longest that a writer waits for readers before it has them put out.
const maxPatience = 30 * time.Second

// Write calls write as one update at every gate, as often as it takes, and returns the
// version that results. The owners cannot fence such a writer for certain, so it keeps its
// places past its deadline, for as long as it lives.
func Write(ctx context.Context, gates []Gate, deadline time.Time, write func(context.Context) error) (int64, error) {
	return retry(ctx, func() (int64, error) { return writeOnce(ctx, gates, deadline, false, nil, write) })
}

// writeOnce is one attempt. prepare, if not nil, runs inside the gates before the update starts.
func writeOnce(ctx context.Context, gates []Gate, deadline time.Time, disposable bool,
	prepare func(*Visits) error, write func(context.Context) error,
) (int64, error) {
	// A writer gives up by hanging up, so it shares no stream with a reader.
	gates, own := slices.Clone(gates), map[*Client]*Client{}
	for i, g := range gates {
		if own[g.Client] == nil {
			own[g.Client] = NewClient(g.Client.peer)
			defer own[g.Client].Close()
		}
		gates[i].Client = own[g.Client]
	}
	v, err := visitAll(ctx, gates, deadline)
	defer v.abandon()
	if err != nil {
		return 0, err
	}
	ctx, lose := context.WithCancelCause(ctx)
	defer lose(nil)
	for _, one := range v.all {
		lost := one.lost()
		panics.Go(func() {
			select {
			case <-lost:
				lose(errLostPlace)
			case <-ctx.Done():
			}
		})
	}
	if err := v.enterInOrder(ctx, disposable); err != nil {
		return 0, err
	}
	writes := int64(0)
	for _, s := range v.States {
		writes = max(writes, s.Next.Writes+1)
	}
	if prepare != nil {
		if err := prepare(v); err != nil {
			return 0, err
		}
	}
	if err := v.ask(ctx, func(ctx context.Context, i int) (wire.GateState, error) { return v.all[i].start(ctx) }); err != nil {
		return 0, err
	}
	if !v.allInside() {
		return 0, errLostPlace
	}
	if err := write(ctx); err != nil {
		// An owner that has banned this writer has hung up too, but that news may come second.
		if disposable && fault.KindOf(err) == fault.Unavailable {
			err = cmp.Or(link.Pause(ctx, time.Second), err)
		}
		return 0, err
	}
	// To start again from here on could count the update twice.
	err = v.ask(ctx, func(ctx context.Context, i int) (wire.GateState, error) { return v.all[i].exit(ctx, writes) })
	if errors.Is(err, link.ErrHungUp) || errors.Is(err, errLostPlace) || err == nil && !v.allInside() {
		return 0, ErrUnconfirmed
	}
	return gate.Version(v.States), err
}

// enterInOrder takes the gates in an order that all writers share, so that none waits for another in a circle.
func (v *Visits) enterInOrder(ctx context.Context, disposable bool) error {
	patience := maxPatience
	if !v.deadline.IsZero() {
		patience = min(time.Until(v.deadline)/2, patience)
	}
	order := make([]int, len(v.gates))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(i, j int) int {
		a, b := v.gates[i].Versions, v.gates[j].Versions
		return cmp.Or(bytes.Compare(a.Owner.Instance[:], b.Owner.Instance[:]), cmp.Compare(a.ID, b.ID))
	})
	for _, i := range order {
		for !v.States[i].Inside {
			request := v.request(time.Minute)
			request.Write, request.Disposable, request.Patience = true, disposable, int64(patience)
			var err error
			if v.States[i], err = v.all[i].enter(ctx, request); err != nil {
				return err
			}
		}
	}
	return nil
}
