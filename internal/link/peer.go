package link

import (
	"context"
	"crypto/rand"
	"sync"
	"sync/atomic"

	"monarch_rdma/internal/flight"
	"monarch_rdma/internal/wire"
)

// Peer is an owner as one holder knows it: its addresses, the epoch and the control stream.
type Peer struct {
	// Owner is from the first handle met. See [Peer.Learn] for the others.
	Owner *wire.Owner
	// Encrypts is set if either side wants TLS. Then nothing crosses a network without it.
	Encrypts bool

	site wire.Site // the holder's
	id   wire.HolderID

	epoch        atomic.Uint64
	acknowledged atomic.Uint64 // the newest epoch that the owner has welcomed
	lastLearned  atomic.Pointer[wire.Owner]
	fencing      flight.Flight
	calling      flight.Flight

	mu      sync.Mutex
	reached bool   // the owner has answered before
	metHere bool   // on its unix socket or loopback, so it is not on a clone of this machine
	known   string // the TCP address at which it last did
	trouble error  // why the latest dial has not succeeded
	control *Caller
	closed  bool
	// What other handles have added to Owner.Local and Owner.Addresses, latest first.
	laterLocals, laterAddresses []string
	moved                       bool // one of them lacks the known address, so a refusal there proves nothing
}

// NewPeer connects nothing yet.
func NewPeer(owner *wire.Owner, encrypt bool) *Peer {
	p := &Peer{Owner: owner, Encrypts: encrypt || owner.Encrypts, site: Here()}
	_, _ = rand.Read(p.id[:]) // never fails
	return p
}

// SameHost reports whether the owner seems to run under this kernel.
func (p *Peer) SameHost() bool { return p.site.Host == p.Owner.Site.Host }

// SameSite reports whether the owner seems to share this network namespace.
func (p *Peer) SameSite() bool { return p.site == p.Owner.Site }

// Epoch returns the current epoch. Streams of an earlier one carry nothing new.
func (p *Peer) Epoch() uint64 { return p.epoch.Load() }

// EndEpoch starts a new epoch, unless the given one is over, because a write sent in it may
// yet land. It must be called before that write is reported as failed, or sent again.
func (p *Peer) EndEpoch(epoch uint64) { p.epoch.CompareAndSwap(epoch, epoch+1) }

// Fenced reports whether no failed write can land any more.
func (p *Peer) Fenced() bool { return p.acknowledged.Load() >= p.epoch.Load() }

// Fence returns once no write that failed before the call can land any more.
func (p *Peer) Fence(ctx context.Context) error {
	for want := p.epoch.Load(); p.acknowledged.Load() < want; {
		err := p.fencing.Do(ctx, func(ctx context.Context) error {
			s, err := p.Dial(ctx, wire.ControlService, AnyPath)
			if err == nil {
				s.Close()
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Trouble says why the owner has not been reached lately, or returns nil.
func (p *Peer) Trouble() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.trouble
}

// Close ends the control stream. Transports close their own streams.
func (p *Peer) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	if p.control != nil {
		p.control.Close()
	}
}
