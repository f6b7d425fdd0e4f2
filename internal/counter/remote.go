package counter

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/guard"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/wire"
)

// writerGrace is how long a writer whose TCP stream has been cut has to notice,
// and stop writing, before its gate opens to the next.
const writerGrace = 2 * time.Second

// GateService gives each stream one turn at a time, which ends with the stream:
// so a holder that dies lets go at once.
func (s *Server) GateService() link.Service {
	return link.Service{Serve: func(stream *link.Stream) {
		v := &visitor{server: s}
		link.Answer(stream, map[wire.Method]link.Method{
			wire.RequestMethod: v.request, wire.AwaitMethod: v.await, wire.BeginMethod: v.begin, wire.LeaveMethod: v.leave,
		}, 1, 1024)
		if v.writing {
			if !stream.Unix {
				time.Sleep(writerGrace)
			}
			stream.FenceHolder()
		}
		v.quit()
	}}
}

// visitor is the owner's end of one stream. Its methods run one at a time.
type visitor struct {
	server   *Server
	turn     *Turn
	patience time.Duration
	writing  bool
}

func (v *visitor) quit() {
	if v.turn != nil {
		v.turn.Leave(false)
	}
	v.turn, v.writing = nil, false
}

func (v *visitor) request(_ context.Context, body []byte) (wire.Status, []byte) {
	request, err := wire.ParseWait(body)
	if err != nil {
		return wire.BadRequest, nil
	}
	v.quit()
	turn, standing, status := v.server.Request(&request.Counter, request.Write, request.AtLeast)
	if v.turn, v.patience = turn, time.Duration(request.Nanoseconds); turn != nil && request.Write && !turn.OpenToWriters() {
		v.quit()
		return wire.ReadOnly, nil
	}
	return status, standing.Append(nil)
}

func (v *visitor) await(ctx context.Context, _ []byte) (wire.Status, []byte) {
	if v.turn == nil {
		return wire.BadRequest, nil
	}
	standing, status := v.turn.Await(ctx, v.patience)
	return status, standing.Append(nil)
}

func (v *visitor) begin(context.Context, []byte) (wire.Status, []byte) {
	if v.turn == nil {
		return wire.BadRequest, nil
	}
	standing := v.turn.Begin()
	v.writing = standing.Inside
	return wire.OK, standing.Append(nil)
}

func (v *visitor) leave(_ context.Context, body []byte) (wire.Status, []byte) {
	if v.turn == nil || len(body) != 1 {
		return wire.BadRequest, nil
	}
	standing := v.turn.Leave(body[0] == 1)
	v.turn, v.writing = nil, false
	return wire.OK, standing.Append(nil)
}

// Gate names one owner's gate.
type Gate struct {
	Peer    *link.Peer
	Counter wire.Range
}

// visit is a holder's stream to one gate.
type visit struct {
	Gate
	*link.Caller
	wire.Standing
	queued bool
}

func (v *visit) ask(ctx context.Context, method wire.Method, body []byte) error {
	reply, err := v.Call(ctx, method, body)
	if err == nil {
		v.Standing, err = wire.ParseStanding(reply)
		v.queued = method == wire.RequestMethod && !v.Inside
	}
	return err
}

type visits []*visit

// each runs f on every visit at once. The first error cancels the rest.
func (all visits) each(ctx context.Context, f func(context.Context, *visit) error) error {
	if len(all) == 1 {
		return f(ctx, all[0])
	}
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var running sync.WaitGroup
	for _, v := range all {
		running.Go(func() {
			var err error
			defer func() {
				if err != nil {
					stop(err)
				}
			}()
			defer guard.Catch(&err)
			err = f(ctx, v)
		})
	}
	running.Wait()
	return context.Cause(ctx)
}

func (all visits) ask(ctx context.Context, method wire.Method, body []byte) error {
	return all.each(ctx, func(ctx context.Context, v *visit) error { return v.ask(ctx, method, body) })
}

// agreed returns the highest version, and whether all are inside at it.
func (all visits) agreed() (version int64, ok bool) {
	for _, v := range all {
		version = max(version, v.Version)
	}
	return version, !slices.ContainsFunc(all, func(v *visit) bool { return !v.Inside || v.Version != version })
}

// errOnceMore means that an attempt lost its place, through nobody's fault.
var errOnceMore = errors.New("once more")

// attempt calls f with a stream to each gate, until it has not lost one. The
// context that f gets also ends if it does.
func attempt(ctx context.Context, gates []Gate, f func(context.Context, visits) (int64, error)) (int64, error) {
	for backoff := new(link.Backoff); ; {
		if err := backoff.Wait(ctx); err != nil {
			return 0, err
		}
		version, err := attemptOnce(ctx, gates, f)
		if !errors.Is(err, errOnceMore) && !errors.Is(err, link.ErrHungUp) {
			return version, err
		}
	}
}

func attemptOnce(ctx context.Context, gates []Gate, f func(context.Context, visits) (int64, error)) (int64, error) {
	ctx, lose := context.WithCancelCause(ctx)
	defer lose(nil)
	var all visits
	for _, g := range gates {
		all = append(all, &visit{Gate: g})
	}
	defer func() {
		for _, v := range all {
			if v.Caller != nil {
				v.Close()
			}
		}
	}()
	err := all.each(ctx, func(ctx context.Context, v *visit) error {
		stream, err := v.Peer.Dial(ctx, wire.GateService, link.AnyPath)
		if err == nil {
			v.Caller = link.NewCaller(stream)
			guard.Go(func() {
				<-v.Ended()
				lose(errOnceMore)
			})
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	return f(ctx, all)
}

// Read calls read, as often as it takes, while every gate stands at one version,
// which it returns.
//
// Owners that train together wait for each other inside their updates. So a
// reader never waits at one gate while inside another at an older version: it
// moves on to the newest that any of them has, or is about to have.
func Read(ctx context.Context, gates []Gate, read func(context.Context) error) (int64, error) {
	return attempt(ctx, gates, func(ctx context.Context, all visits) (int64, error) {
		for target, agreed := int64(0), false; !agreed; {
			err := all.each(ctx, func(ctx context.Context, v *visit) error {
				if (v.Inside || v.queued) && v.Version == target {
					return nil
				}
				return v.ask(ctx, wire.RequestMethod, (&wire.Wait{Counter: v.Counter, AtLeast: target}).Append(nil))
			})
			newest, ok := all.agreed()
			if err == nil && !ok && (newest == target || len(all) == 1) {
				err = all.ask(ctx, wire.AwaitMethod, nil)
			}
			if err != nil {
				return 0, err
			}
			target, agreed = all.agreed()
		}
		if err := read(ctx); err != nil {
			return 0, err
		}
		if err := all.ask(ctx, wire.LeaveMethod, []byte{0}); err != nil {
			return 0, err
		}
		if version, ok := all.agreed(); ok {
			return version, nil
		}
		return 0, errOnceMore
	})
}

// Write calls write as one update at every gate, and returns the highest version
// that results. Writers have to list the gates in the same order. Readers that
// take longer than patience are put out.
func Write(ctx context.Context, gates []Gate, patience time.Duration, write func(context.Context) error) (int64, error) {
	return attempt(ctx, gates, func(ctx context.Context, all visits) (int64, error) {
		for _, v := range all {
			err := v.ask(ctx, wire.RequestMethod, (&wire.Wait{Counter: v.Counter, Write: true, Nanoseconds: int64(patience)}).Append(nil))
			if err == nil && !v.Inside {
				err = v.ask(ctx, wire.AwaitMethod, nil)
			}
			if err != nil {
				return 0, err
			}
		}
		if err := all.ask(ctx, wire.BeginMethod, nil); err != nil {
			return 0, err
		}
		// On a failure the streams just end, and each owner then fences what may be left of it.
		if err := write(ctx); err != nil {
			return 0, err
		}
		// To start again now could count the update twice.
		if err := all.ask(ctx, wire.LeaveMethod, []byte{1}); errors.Is(err, link.ErrHungUp) || errors.Is(err, errOnceMore) {
			return 0, ErrUnconfirmed
		} else if err != nil {
			return 0, err
		}
		version, _ := all.agreed()
		return version, nil
	})
}

// ErrUnconfirmed is the failure of an update whose stream was lost at the very end.
var ErrUnconfirmed = fault.Errorf(fault.Unreachable, "lost touch with an owner as the update ended: it may or may not have counted")
