package replica

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"reflect"
	"slices"
	"sync"
	"time"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/wire"
)

const (
	// checkInEvery is the time between check-ins during a fill, and how long a wait lasts before it is worth one.
	checkInEvery = 500 * time.Millisecond
	// checkInGap is the least time between those of pulls that have ended.
	checkInGap = 100 * time.Millisecond
	// checkInPatience is how long an owner has to answer one.
	checkInPatience = 30 * time.Second
)

// presence keeps a replica's entry in its owner's roster up to date. It works in the background,
// so no pull waits for it or fails by it, and it does nothing while the replica is at rest.
type presence struct {
	mu      sync.Mutex
	state   wire.ReplicaState // but for its versions, and the progress of fill
	fill    *fill             // that is under way
	changed bool              // since the last check-in
	running bool              // the goroutine that checks in
	urgent  chan struct{}     // has one if the change is not to wait; nil until the first

	// These belong to that goroutine.
	gate *wire.Handle // of the last check-in
	last wire.CheckIn
}

// Awaiting says that the replica is waiting for a version, until end is called.
func (r *Replica) Awaiting(version int64) (end func()) {
	r.changePresence(false, func(p *presence) {
		if p.state.Phase == wire.Idle {
			p.state.Phase, p.state.Target = wire.Awaiting, version
		}
	})
	return func() {
		r.changePresence(false, func(p *presence) {
			if p.state.Phase == wire.Awaiting && p.state.Target == version {
				p.state.Phase = wire.Idle
			}
		})
	}
}

// entering says that a pull or a fetch has something to read. end takes the outcome from *err.
func (r *Replica) entering(err *error) (end func()) {
	r.changePresence(false, func(p *presence) { p.state.Phase = wire.Entering })
	return func() {
		r.changePresence(true, func(p *presence) {
			if p.fill != nil {
				p.fill.describe(&p.state)
			}
			if p.fill, p.state.Phase, p.state.Failure = nil, wire.Idle, ""; *err != nil {
				p.state.Failure = (*err).Error()
			}
		})
	}
}

// filling says that bytes are about to move. The caller has the replica's turn.
func (r *Replica) filling(f *fill, routes []wire.Routes) {
	r.changePresence(false, func(p *presence) {
		p.fill, p.state.Phase, p.state.Target, p.state.Routes = f, wire.Filling, 0, 0
		for i, route := range routes {
			p.state.Target, p.state.Routes = max(p.state.Target, f.stamps[i].Version), p.state.Routes|route
		}
		if owner := r.sharing.contact.Owner; owner != nil {
			p.state.Name = owner.String() // as those that take from it will say
		}
	})
}

// checkIn has the owner told of the replica's versions soon.
func (r *Replica) checkIn() { r.changePresence(true, func(*presence) {}) }

func (r *Replica) changePresence(urgent bool, change func(*presence)) {
	p := &r.presence
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.urgent == nil {
		host, _ := os.Hostname()
		p.state = wire.ReplicaState{Member: r.member, Name: fmt.Sprintf("%s:%d", host, os.Getpid()), Shares: r.share}
		p.urgent = make(chan struct{}, 1)
		context.AfterFunc(r.closed, r.checkIn)
	}
	change(p)
	if p.changed = true; urgent && len(p.urgent) == 0 {
		p.urgent <- struct{}{}
	}
	if !p.running {
		p.running = true
		panics.Go(r.keepCheckingIn)
	}
}

func (r *Replica) keepCheckingIn() {
	p := &r.presence
	for running := true; running; {
		select {
		case <-p.urgent:
			r.sendPresence()
			_ = link.Pause(r.closed, checkInGap)
		case <-time.After(checkInEvery):
			r.sendPresence()
		}
		p.mu.Lock()
		running = p.changed || p.fill != nil
		p.running = running
		p.mu.Unlock()
	}
}

// sendPresence repeats itself only during a fill, where silence then shows a replica that is frozen.
func (r *Replica) sendPresence() {
	p := &r.presence
	state, gate := r.takePresence()
	send := func(s wire.ReplicaState) {
		ctx, stop := context.WithTimeout(context.Background(), checkInPatience)
		defer stop()
		p.last = wire.CheckIn{Gate: p.gate.Range, Serial: p.last.Serial + 1, ReplicaState: s}
		if _, err := call(ctx, r.host.Blocks(p.gate.Owner), wire.CheckInMethod, p.last.Append(nil)); err != nil {
			p.last.ReplicaState = wire.ReplicaState{} // so that the next is not taken for a repeat
		}
	}
	if p.gate != nil && (state.Phase == wire.Closed || p.gate.Range != gate.Range) {
		send(wire.ReplicaState{Member: r.member, Phase: wire.Closed})
		p.gate = nil
	}
	news := state.Phase == wire.Filling || !reflect.DeepEqual(state, p.last.ReplicaState)
	if news && state.Phase != wire.Closed && gate.HasModelService() {
		p.gate = &gate
		send(state)
	}
}

// takePresence returns what there is to say, and the gate of the owner to say it to.
func (r *Replica) takePresence() (wire.ReplicaState, wire.Handle) {
	p := &r.presence
	p.mu.Lock()
	state := p.state
	if p.changed = false; p.fill != nil {
		p.fill.describe(&state)
	}
	if len(p.urgent) > 0 {
		<-p.urgent
	}
	p.mu.Unlock()
	if state.Phase != wire.Awaiting && state.Phase != wire.Filling {
		state.Target = -1
	}
	if r.closed.Err() != nil {
		state.Phase = wire.Closed
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	state.Version, state.Fetched = r.state.held.current(), r.spare.held.current()
	if state.Fetched <= state.Version {
		state.Fetched = -1
	}
	return state, r.model.Latest().Ranks[0].Versions
}

// current returns the version if it is whole, and is that of the owners that are followed now. Otherwise it is -1.
func (h *held) current() int64 {
	if !h.valid || h.partly || h.stamps == nil {
		return -1
	}
	return h.number
}

// describe sets a state's account of the bytes.
func (f *fill) describe(s *wire.ReplicaState) {
	f.mu.Lock()
	defer f.mu.Unlock()
	s.Done, s.Total, s.FromOwners, s.FromReplicas = f.arrived, f.total, f.fromOwners, nil
	for name, bytes := range f.fromReplicas {
		s.FromReplicas = append(s.FromReplicas, wire.Contributor{Name: name, Bytes: bytes})
	}
	slices.SortFunc(s.FromReplicas, func(a, b wire.Contributor) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Name, b.Name))
	})
}
