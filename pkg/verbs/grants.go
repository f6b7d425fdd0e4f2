package verbs

import (
	"context"
	"errors"
	"slices"
	"sync"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// grant is a key that the owner has given, for one window of a buffer.
type grant struct {
	wire.Grant
	id     wire.BufferID
	key    wire.Key
	covers uint64
}

// grantID names a buffer by its slot: so the cache never outgrows the owner's
// table, however many buffers come and go.
type grantID struct {
	slot   uint32
	window uint64
}

// firstByte is where an operation starts. An empty one, which may be at the buffer's end, takes the byte before.
func firstByte(op *transport.Op) uint64 {
	if op.Remote.Size == 0 {
		return max(op.Remote.Offset, 1) - 1
	}
	return op.Remote.Offset
}

func (r *rail) grantID(op *transport.Op) grantID {
	return grantID{op.Remote.ID.Slot(), firstByte(op) / r.nic.host.window}
}

func (r *rail) cached(op *transport.Op) (grant, bool) {
	g, ok := r.grants[r.grantID(op)]
	return g, ok && g.id == op.Remote.ID && g.key == op.Remote.Key
}

// setRemote checks bounds and access first, since a request that the device refuses breaks its queue pair.
func (t *target) setRemote(op *transport.Op, kind wire.Kind, g *wire.Grant) {
	switch {
	case !op.Remote.Within(g.Size):
		t.err = wire.OutOfBounds.Err()
	case kind == wire.Write && g.Access&wire.Writable == 0:
		t.err = wire.ReadOnly.Err()
	default:
		t.remote, t.remoteKey, t.err = g.Address+firstByte(op), g.Key, nil
	}
}

// resolve finds operations' remote keys. It starts requests for those that it lacks, which
// all come in one round trip.
func (p *jobKeys) resolve(ctx context.Context, resolving *sync.WaitGroup, uses []railOp) {
	type request struct {
		rail   int
		window wire.Range
	}
	wanted, waiting, size := make([][]wire.Range, len(p.rails)), map[request][]int{}, p.conn.host.window
	p.conn.mu.Lock()
	for _, u := range uses {
		op, r := &p.job.Ops[u.op], p.rails[u.rail]
		if g, ok := r.cached(op); ok {
			p.target(u.op, u.rail).setRemote(op, p.job.Kind, &g.Grant)
			continue
		}
		want := request{u.rail, wire.Range{ID: op.Remote.ID, Key: op.Remote.Key, Offset: r.grantID(op).window * size, Size: size}}
		if waiting[want] == nil {
			wanted[u.rail] = append(wanted[u.rail], want.window)
		}
		waiting[want] = append(waiting[want], u.op)
	}
	p.conn.mu.Unlock()

	for j, r := range p.rails {
		for windows := range slices.Chunk(wanted[j], wire.MaxGrants) {
			resolving.Go(func() {
				grants, errs := r.requestGrants(ctx, windows)
				for k, window := range windows {
					for _, i := range waiting[request{j, window}] {
						if t := p.target(i, j); errs[k] != nil {
							t.err = errs[k]
						} else {
							t.setRemote(&p.job.Ops[i], p.job.Kind, &grants[k])
						}
					}
				}
			})
		}
	}
}

// requestGrants asks the owner, and caches the grants.
func (r *rail) requestGrants(ctx context.Context, windows []wire.Range) (grants []wire.Grant, errs []error) {
	var reason string
	err := func() (err error) {
		defer panics.Catch(&err)
		body := []byte{r.remote.Index}
		for i := range windows {
			body = windows[i].Append(body)
		}
		if body, err = r.conn.call(ctx, wire.ResolveMethod, body); err == nil {
			grants, reason, err = wire.ParseGrants(body, len(windows))
		}
		return err
	}()
	if err != nil {
		if errors.Is(err, link.ErrHungUp) {
			r.conn.Close()
			err = transport.ErrAgain
		}
		return nil, slices.Repeat([]error{err}, len(windows))
	}
	unregistered := unavailable("the owner's memory cannot be registered: %s", reason)
	r.conn.mu.Lock()
	defer r.conn.mu.Unlock()
	for i, g := range grants {
		switch errs = append(errs, g.Status.Err()); g.Status {
		case wire.OK:
			w := windows[i]
			id, covers := grantID{w.ID.Slot(), w.Offset / w.Size}, windowAt(w.Offset, w.Size, g.Size).size
			r.granted += covers - r.grants[id].covers
			r.grants[id] = grant{g, w.ID, w.Key, covers}
		case wire.Unregistered:
			errs[i] = unregistered
		}
	}
	return grants, errs
}
