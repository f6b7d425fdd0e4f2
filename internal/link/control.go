package link

import (
	"context"
	"errors"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/wire"
)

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

// CallIfConnected is one try of Call, on a control stream that is open already.
func (p *Peer) CallIfConnected(ctx context.Context, method wire.Method, body []byte) ([]byte, error) {
	c := p.caller()
	if c == nil {
		return nil, ErrHungUp
	}
	return c.Call(ctx, method, body)
}

// reserveTurn is held by the call that is using the process's reserved descriptor.
var reserveTurn = make(chan struct{}, 1)

// CallOnReserve is Call for a process that has no descriptor left. It uses the
// reserved one, for a stream of its own that lasts as long as the call.
func (p *Peer) CallOnReserve(ctx context.Context, method wire.Method, body []byte) ([]byte, error) {
	select {
	case reserveTurn <- struct{}{}:
		defer func() { <-reserveTurn }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	defer fd.Reserve()
	for backoff := new(Backoff); ; {
		if err := backoff.Wait(ctx); err != nil {
			return nil, err
		}
		fd.FreeReserve()
		s, err := p.Dial(ctx, wire.ControlService, AnyPath)
		if err != nil {
			return nil, err
		}
		reply, err := s.Exchange(ctx, wire.Message{Code: uint8(method), ID: 1, Body: body})
		s.Abort()
		if err == nil {
			return reply.Body, wire.Status(reply.Code).Err()
		}
		if !errors.Is(err, ErrHungUp) {
			return nil, err
		}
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
	p.control.cancels = true
	return nil
}
