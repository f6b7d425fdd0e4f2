package session

import (
	"context"
	"time"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/wire"
)

// gateVisit is a visit to an owner that has only the gate service. That takes a stream for
// each place, and cannot stop waiting except by hanging up.
type gateVisit struct {
	peer     *link.Peer
	versions wire.Range
	caller   *link.Caller // nil after hanging up

	least   wire.Stamp
	queued  wire.GateState // what the owner said when it queued the place
	waiting chan awaited   // not nil while the owner has yet to answer an AwaitMethod
}

type awaited struct {
	state wire.GateState
	err   error
}

func (v *gateVisit) dial(ctx context.Context) error {
	stream, err := v.peer.Dial(ctx, wire.GateService, link.AnyPath)
	if err == nil {
		v.caller = link.NewCaller(stream)
	}
	return err
}

func askGate(ctx context.Context, caller *link.Caller, method wire.Method, body []byte) (wire.GateState, error) {
	reply, err := caller.Call(ctx, method, body)
	if err != nil {
		return wire.GateState{}, err
	}
	s, err := wire.ParseGateReply(reply)
	state := wire.GateState{Next: wire.Stamp{Version: s.Version}, Inside: s.Inside}
	if s.Inside {
		state.Committed = state.Next
	}
	return state, err
}

func (v *gateVisit) enter(ctx context.Context, request wire.Enter) (state wire.GateState, err error) {
	if v.waiting != nil && request.Least != v.least {
		v.abandon()
	}
	if v.caller == nil {
		if err := v.dial(ctx); err != nil {
			return state, err
		}
	}
	if v.waiting == nil {
		wait := wire.Wait{Counter: v.versions, AtLeast: request.Least.Version, Nanoseconds: request.Patience, Write: request.Write}
		if state, err = askGate(ctx, v.caller, wire.RequestMethod, wait.Append(nil)); err != nil || state.Inside {
			return state, err
		}
		caller, replied := v.caller, make(chan awaited, 1)
		v.least, v.queued, v.waiting = request.Least, state, replied
		panics.Go(func() {
			state, err := askGate(context.Background(), caller, wire.AwaitMethod, nil) // which ends with the stream
			replied <- awaited{state, err}
		})
	}
	select {
	case reply := <-v.waiting:
		v.waiting = nil
		return reply.state, reply.err
	case <-time.After(time.Duration(request.Wait)):
		return v.queued, nil
	case <-ctx.Done():
		return v.queued, context.Cause(ctx)
	}
}

func (v *gateVisit) start(ctx context.Context) (wire.GateState, error) {
	return askGate(ctx, v.caller, wire.BeginMethod, nil)
}

func (v *gateVisit) exit(ctx context.Context, writes int64) (wire.GateState, error) {
	if v.waiting != nil || v.caller == nil {
		v.abandon()
		return wire.GateState{}, nil
	}
	return askGate(ctx, v.caller, wire.LeaveMethod, []byte{byte(min(writes, 1))})
}

func (v *gateVisit) abandon() {
	if v.caller != nil {
		v.caller.Close()
	}
	v.caller, v.waiting = nil, nil
}

func (v *gateVisit) lost() <-chan struct{} { return v.caller.Ended() }
