package link

import (
	"context"
	"slices"
	"time"

	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/wire"
)

// Paths is the kinds of socket that a dial may use.
type Paths uint8

// The paths.
const (
	UnixPath Paths = 1 << iota
	TCPPath
	AnyPath = UnixPath | TCPPath
)

const (
	// headStart is how long the likeliest address runs alone.
	headStart = 200 * time.Millisecond
	// refusalGrace is how long the other addresses have to answer once the likeliest
	// has refused: enough for a cloned machine that only seems to be this one.
	refusalGrace = 500 * time.Millisecond
)

// Dial opens a stream to the owner, in the current epoch.
//
// It fails at once if the owner has exited, and after one round of its
// addresses if it has never answered. Otherwise it tries until ctx ends: the
// owner is only frozen, or the network may come back.
func (p *Peer) Dial(ctx context.Context, service wire.Service, paths Paths) (*Stream, error) {
	for backoff := new(Backoff); ; {
		if err := backoff.Wait(ctx); err != nil {
			return nil, err
		}
		attempts := p.attempts(service, paths)
		winner := race(ctx, attempts)
		if winner != nil {
			p.note(winner, nil)
			return winner.stream, nil
		}
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		final, err := p.explain(attempts)
		if p.note(nil, err); final {
			return nil, err
		}
	}
}

// Pause sleeps, unless ctx ends first.
func Pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// attempts lists where to call. The first is likely if there is reason to
// think that the owner, while it lives, answers there.
func (p *Peer) attempts(service wire.Service, paths Paths) (attempts []*attempt) {
	hello := wire.Hello{
		Oldest: wire.Version, Newest: wire.Version, Service: service,
		Target: p.Owner.Instance.Alias(), Holder: p.id, Epoch: p.Epoch(),
	}
	add := func(address string, likely bool) {
		if !slices.ContainsFunc(attempts, func(a *attempt) bool { return a.address == address }) {
			attempts = append(attempts, &attempt{owner: p.Owner, encrypt: p.Encrypts, hello: hello, address: address, likely: likely && len(attempts) == 0})
		}
	}
	p.mu.Lock()
	known, moved := p.known, p.moved
	locals := slices.Concat(p.laterLocals, []string{p.Owner.Local})
	addresses := slices.Concat(p.laterAddresses, p.Owner.Addresses)
	p.mu.Unlock()
	// An owner that has answered at a remote address is on a clone of this machine, whatever
	// its site says. For one that is really here, a missing unix socket proves that it has
	// exited, even if another process has taken its port since.
	local := p.SameSite() && (known == "" || slices.Contains(locals, known))
	if paths == UnixPath || local && (paths == AnyPath || !unixSocketExists(p.Owner.Instance)) {
		add(unixName, true)
	}
	if paths&TCPPath != 0 {
		if known != "" {
			add(known, !moved)
		}
		if p.SameSite() {
			for _, address := range locals {
				add(address, len(locals) == 1)
			}
		}
		for _, address := range addresses {
			add(address, false)
		}
	}
	return attempts
}

// race returns the first attempt that the owner accepts, or nil. Every attempt
// has ended by then.
func race(ctx context.Context, attempts []*attempt) (winner *attempt) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	ended := make(chan *attempt)
	othersMay := make(chan struct{})
	for _, a := range attempts {
		panics.Go(func() {
			defer func() { ended <- a }()
			defer panics.Catch(&a.err)
			if attempts[0].likely && !a.likely {
				select {
				case <-othersMay:
				case <-time.After(headStart):
				case <-ctx.Done():
				}
			}
			a.err = a.run(ctx)
		})
	}
	for range attempts {
		switch a := <-ended; {
		case a.err == nil && winner == nil:
			winner = a
			stop()
		case a.err == nil:
			a.stream.Close()
		case a.likely:
			close(othersMay)
			if a.absent() {
				defer time.AfterFunc(refusalGrace, stop).Stop()
			}
		}
	}
	return winner
}

func (p *Peer) note(winner *attempt, trouble error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.trouble = trouble
	if winner == nil {
		return
	}
	p.reached = true
	p.metHere = p.metHere || winner.stream.Unix || winner.ip.IsLoopback()
	if !winner.stream.Unix {
		p.known, p.moved = winner.address, false
	}
	p.acknowledged.Store(max(p.acknowledged.Load(), winner.hello.Epoch))
}
