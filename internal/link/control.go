package link

import (
	"context"
	"errors"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/wire"
)

// Control is the service that answers [Peer.Call].
func Control(methods map[wire.Method]Method) Service {
	const maxOpen, maxBody = 16384, 1024
	return Service{Serve: func(s *Stream) { Answer(s, methods, maxOpen, maxBody) }}
}

// Call sends a control request and returns the body of its reply. A request
// whose stream is cut is sent again, so it has to be safe to repeat.
func (p *Peer) Call(ctx context.Context, method wire.Method, body []byte) ([]byte, error) {
	for backoff := new(Backoff); ; {
		if err := backoff.Wait(ctx); err != nil {
			return nil, err
		}
		if err := p.Fence(ctx); err != nil {
			return nil, err
		}
		c := p.caller()
		if c == nil {
			if err := p.calling.Do(ctx, p.dialControl); err != nil {
				return nil, err
			}
			if c = p.caller(); c == nil {
				continue
			}
		}
		if reply, err := c.Call(ctx, method, body); !errors.Is(err, ErrHungUp) {
			return reply, err
		}
		p.mu.Lock()
		if p.control == c {
			p.control = nil
		}
		p.mu.Unlock()
	}
}

func (p *Peer) caller() *Caller {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.control
}

func (p *Peer) dialControl(ctx context.Context) error {
	s, err := p.Dial(ctx, wire.ControlService, AnyPath)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed:
		s.Close()
		return fault.ErrClosed
	case p.control != nil:
		s.Close()
		return nil
	}
	p.control = NewCaller(s)
	return nil
}
