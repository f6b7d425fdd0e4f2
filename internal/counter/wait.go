package counter

import (
	"context"
	"fmt"
	"math"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/wire"
)

const (
	// maxWait bounds what a wait costs its owner if the holder is frozen, or if the owner is too old to hear a cancel.
	maxWait = time.Minute
	// A wait that has timed out spends a quarter as long again asking for the value, up to maxLastLook.
	maxLastLook = 200 * time.Millisecond
	// anyValue makes a wait into a look.
	anyValue = math.MinInt64
)

// Wait returns a remote counter's value once it is at least atLeast. patience
// says when the owner need wait no longer, as ctx will have ended.
func Wait(ctx context.Context, peer *link.Peer, counter wire.Range, atLeast int64, patience time.Duration) (int64, error) {
	request := (&wire.Wait{Counter: counter, AtLeast: atLeast, Nanoseconds: int64(min(patience, maxWait))}).Append(nil)
	for began := time.Now(); ; {
		switch reply, err := peer.Call(ctx, wire.WaitMethod, request); {
		case err == nil && len(reply) == 0:
		case err == nil:
			return wire.ParseValue(reply)
		case fault.KindOf(err) != fault.Timeout:
			return 0, err
		default:
			value, seen := look(peer, counter, min(time.Since(began)/4, maxLastLook))
			if seen && value >= atLeast {
				return value, nil
			}
			return 0, withValue(err, value, seen)
		}
	}
}

func look(peer *link.Peer, counter wire.Range, limit time.Duration) (value int64, seen bool) {
	ctx, stop := context.WithTimeout(context.Background(), limit)
	defer stop()
	request := wire.Wait{Counter: counter, AtLeast: anyValue, Nanoseconds: int64(maxWait)}
	reply, err := peer.CallIfConnected(ctx, wire.WaitMethod, request.Append(nil))
	if err == nil {
		value, err = wire.ParseValue(reply)
	}
	return value, err == nil
}

// Explain adds a counter's value to the timeout of a wait in this process.
func (s *Server) Explain(cause error, counter *wire.Range) error {
	if fault.KindOf(cause) == fault.Timeout {
		s.Watch(counter, anyValue, func(value int64, status wire.Status) { cause = withValue(cause, value, status == wire.OK) })
	}
	return cause
}

func withValue(timeout error, value int64, seen bool) error {
	if !seen {
		return fmt.Errorf("%w with no value seen", timeout)
	}
	return fmt.Errorf("%w with the value last seen at %d", timeout, value)
}
