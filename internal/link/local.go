package link

import (
	"context"
	"errors"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/ring"
	"monarch_rdma/internal/wire"
)

// ErrForNow is wrapped by a refusal that is worth asking about again.
var ErrForNow = errors.New("for now")

// DialLocal opens a stream on the owner's unix socket, and runs the service's own
// handshake there. An error of kind [fault.Unavailable] says why there can be none.
func (p *Peer) DialLocal(ctx context.Context, service wire.Service, handshake func(*Stream) error) (*Stream, error) {
	switch {
	case !p.SameHost():
		return nil, fault.Errorf(fault.Unavailable, "the owner is on another host")
	case !p.SameSite():
		return nil, fault.Errorf(fault.Unavailable, "the owner is in another network namespace")
	}
	// An owner that dies during the handshake shows as gone on the next try.
	for tries := 1; ; tries++ {
		switch stream, err := p.dialNear(ctx, service, handshake); {
		case err == nil:
			return stream, nil
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case fault.KindOf(err) != fault.Failed || fd.Exhausted(err):
			return nil, err
		case tries == 6:
			return nil, fault.Errorf(fault.Unavailable, "its handshake fails %w, as when the owner is out of descriptors: %v", ErrForNow, err)
		}
		_ = Pause(ctx, time.Duration(tries*tries)*10*time.Millisecond)
	}
}

func (p *Peer) dialNear(ctx context.Context, service wire.Service, handshake func(*Stream) error) (*Stream, error) {
	stream, err := p.Dial(ctx, service, UnixPath)
	if errors.Is(err, ErrGone) {
		if stream, err = p.Dial(ctx, wire.ControlService, TCPPath); err == nil {
			stream.Close()
			return nil, fault.Errorf(fault.Unavailable, "the owner's unix socket is not visible here")
		}
	}
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, stream.Shutdown)
	if err = handshake(stream); !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		stream.Close()
	}
	return stream, err
}

// OfferRing moves the owner's end of a unix stream to shared memory, until its Close.
func (s *Stream) OfferRing() error { return s.useRing(ring.Offer(s.Socket)) }

// AcceptRing is the holder's part of that, as a handshake for [Peer.DialLocal].
func (s *Stream) AcceptRing() error { return s.useRing(ring.Accept(s.Socket)) }

func (s *Stream) useRing(r *ring.Ring, err error) error {
	if err == nil {
		s.over = r
	}
	return err
}
