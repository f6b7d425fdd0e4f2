package replica

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"monarch_rdma/internal/wire"
)

// sharing is what a replica keeps from round to round. It is guarded by the replica's turn.
type sharing struct {
	server  *Server     // nil until the replica has joined a round, and if it cannot listen
	contact wire.Handle // a buffer whose key lets others ask for blocks
	offer   *offer
	// overlaps has, by our layout and another, which of our blocks that has, or nil for few.
	overlaps map[[2]uint64][]bool
	// announced is set once an owner with no snapshots has heard of the replica.
	announced, warned bool

	serving atomic.Bool // the state has been offered, and not withdrawn since

	mu       sync.Mutex
	releases []<-chan struct{} // of the buffers that have been dropped
}

// startOffering makes the offer of a round, in place of any other.
func (r *Replica) startOffering(s *store, ranks []rank, report wire.Report) *offer {
	if err := r.listen(); err != nil && !r.sharing.warned {
		r.sharing.warned = true
		r.host.Log(slog.LevelWarn, "a replica cannot serve others, and only reads: %v", err)
	}
	if s.exposed == nil {
		s.exposed = &exposed{host: r.host, memories: s.memories, buffers: map[int]wire.Handle{}}
	}
	r.sharing.serving.Store(r.state.exposed != nil)
	report.Contact = r.sharing.contact
	o := &offer{
		host: r.host, round: report.Round, ranks: ranks, report: report, plan: r.plan, where: s.where, exposed: s.exposed,
		blocks: make([]offered, len(r.plan.blocks)),
	}
	r.setOffer(o)
	return o
}

func (r *Replica) listen() error {
	if r.sharing.server != nil {
		return nil
	}
	server, err := r.host.Server()
	if err != nil {
		return err
	}
	contact, err := r.host.Expose(make([]byte, 1), nil)
	if err == nil {
		r.sharing.server, r.sharing.contact = server, contact
	}
	return err
}

func (r *Replica) setOffer(o *offer) {
	if old := r.sharing.offer; old != nil {
		old.end()
	}
	if r.sharing.offer = o; r.sharing.server != nil {
		r.sharing.server.setOffer(r.sharing.contact.ID, o)
	}
}

// stopOffering also tells the owner, so that it sends nobody here.
func (r *Replica) stopOffering() {
	if o := r.sharing.offer; o != nil {
		r.setOffer(nil)
		r.tell(o.ranks[0].owner, wire.QuitMethod, o.report)
	}
}

func (r *Replica) stopOfferingFrom(s *store) {
	if o := r.sharing.offer; o != nil && o.where == s.where {
		r.stopOffering()
	}
}

// withdraw stops serving from a store, and drops its buffers without waiting for their readers.
func (r *Replica) withdraw(s *store) {
	r.stopOfferingFrom(s)
	if s.exposed != nil {
		r.sharing.drop(s.exposed.withdraw())
		s.exposed = nil
	}
	r.sharing.serving.Store(r.state.exposed != nil)
}

// Serving reports whether other replicas may read the state, until it is withdrawn.
func (r *Replica) Serving() bool { return r.sharing.serving.Load() }

func (r *Replica) stopSharing() {
	if r.sharing.server != nil {
		r.sharing.drop([]wire.BufferID{r.sharing.contact.ID})
	}
}

func (s *sharing) drop(buffers []wire.BufferID) {
	if len(buffers) == 0 {
		return
	}
	released := s.server.drop(buffers)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.releases = slices.DeleteFunc(append(s.releases, released...), func(done <-chan struct{}) bool {
		select {
		case <-done:
			return true
		default:
			return false
		}
	})
}

// Withdraw stops serving the state until the next pull, unless one is under way.
func (r *Replica) Withdraw() bool {
	select {
	case r.turn <- struct{}{}:
		defer r.endTurn()
		r.withdraw(&r.state)
		return true
	default:
		return false
	}
}

// AwaitReleases returns once no other replica can be reading memory that has been withdrawn.
func (r *Replica) AwaitReleases(ctx context.Context) error {
	r.sharing.mu.Lock()
	releases := slices.Clone(r.sharing.releases)
	r.sharing.mu.Unlock()
	for _, done := range releases {
		select {
		case <-done:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}
