package session

import (
	"context"
	"time"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/wire"
)

// activity answers a [wire.ActivityMethod].
func (h *modelStream) activity(body []byte) replier {
	if len(body) != wire.RangeSize {
		return refuse(wire.BadRequest)
	}
	versions := wire.ParseRange(body)
	return h.withRank(&versions, func(r *Rank) (wire.Status, []byte) {
		activity := r.Gate.Activity()
		if s := r.Snapshots; s != nil {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.shelf.AddActivity(&activity)
		}
		return wire.OK, activity.Append(nil)
	})
}

// Inspection is what a rank's owner has said. Each part is nil if it has not.
type Inspection struct {
	State    *wire.GateState
	Activity *wire.Activity
}

// Inspect asks about a rank, and brings its table up to date. It takes no place at the gate. After
// an error, it returns what it had learnt by then. An owner of the first release says only its version.
func Inspect(ctx context.Context, peer *link.Peer, rank *wire.Rank) (found Inspection, err error) {
	if !rank.Versions.HasModelService() {
		version, err := counter.Wait(ctx, peer, rank.Versions.Range, 0, time.Second)
		if err == nil {
			found.State = &wire.GateState{Committed: wire.Stamp{Version: version, Mark: wire.Mark{Step: version}}}
		}
		return found, err
	}
	c := NewClient(peer)
	defer c.Close()
	_, err = retry(ctx, func() (_ struct{}, err error) { return struct{}{}, c.inspect(ctx, rank, &found) })
	return found, err
}

func (c *Client) inspect(ctx context.Context, rank *wire.Rank, found *Inspection) error {
	caller, err := c.Connect(ctx)
	if err != nil {
		return err
	}
	request := rank.Versions.Range.Append(nil)
	state, err := askState(ctx, caller, wire.LookMethod, request)
	if err != nil {
		return err
	}
	found.State = &state
	reply, err := caller.Call(ctx, wire.ActivityMethod, request)
	if err != nil {
		return err
	}
	activity, err := wire.ParseActivity(reply)
	if err != nil {
		return err
	}
	found.Activity = &activity
	// The outline is left alone, since it can change at every step.
	updated := *rank
	err = c.update(ctx, &updated, &wire.GateState{Table: state.Table, Outline: rank.Outline.Generation})
	if err == nil {
		*rank = updated
	}
	return err
}
