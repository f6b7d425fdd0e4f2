package verbs

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

const (
	maxRails = 16
	// probeTimeout is a little over the time after which a device gives up.
	probeTimeout = 2500 * time.Millisecond
	// No new round of pairs is tried after searchTime.
	searchTime = 3 * time.Second
	// Retry is how long a path that has failed is passed over.
	Retry = 5 * time.Minute
)

func unavailable(format string, args ...any) error {
	return fault.Errorf(fault.Unavailable, format, args...)
}

// NewDialer returns the holder's side, for memory in those two places.
func NewDialer(host *Host, gpus transport.GPUs) transport.Dialer {
	d := &dialer{host: host, gpus: gpus}
	return func(ctx context.Context, peer *link.Peer) (transport.Conn, error) {
		for {
			c, err := d.dial(ctx, peer)
			if err == nil {
				return c, nil
			}
			if !errors.Is(err, link.ErrHungUp) {
				return nil, err
			}
			if err := link.Pause(ctx, 20*time.Millisecond); err != nil {
				return nil, err
			}
		}
	}
}

type dialer struct {
	host   *Host
	gpus   transport.GPUs
	failed sync.Map // suspect to the time of its last failure
	most   sync.Map // *link.Peer to railCount
}

// railCount is the most rails that there have been to an owner under some options.
type railCount struct {
	options *Options
	rails   int
}

type suspect struct {
	owner         wire.Instance
	local, remote uint8
}

func (d *dialer) dial(ctx context.Context, peer *link.Peer) (*conn, error) {
	options := d.host.options()
	local, down := d.host.usable(options, cuda.Opened(d.gpus.Local))
	if len(local) == 0 {
		return nil, unavailable("this process has no NIC to use: %w", down)
	}
	stream, err := peer.Dial(ctx, wire.VerbsService, link.AnyPath)
	if err != nil {
		return nil, err
	}
	c := newConn(d.host, options, d.gpus, peer, stream)
	setUp, cancel := context.WithTimeoutCause(ctx, options.InitTimeout,
		unavailable("no queue pair after %v (rdma_qp_init_timeout)", options.InitTimeout))
	defer cancel()
	if err := d.connectRails(setUp, c, local); err != nil {
		c.Close()
		return nil, err
	}
	if most, ok := d.most.Load(peer); ok && most.(railCount).options == options && most.(railCount).rails > len(c.rails) {
		c.degraded = true
	} else {
		d.most.Store(peer, railCount{options, len(c.rails)})
	}
	panics.Go(func() {
		<-c.caller.Ended()
		c.Close()
	})
	return c, nil
}

// connectRails tries the best pairs together, and others only if none of them works.
func (d *dialer) connectRails(ctx context.Context, c *conn, local []wire.NIC) error {
	body, err := c.call(ctx, wire.ListMethod, []byte{byte(d.gpus.Remote)})
	if err != nil {
		return err
	}
	offer, err := wire.ParseOffer(body)
	if err != nil {
		return unavailable("%w", err)
	}
	limit := min(cmp.Or(c.options.MaxNICs, maxRails), cmp.Or(int(offer.MaxNICs), maxRails), maxRails)
	key := func(p pair) suspect { return suspect{c.peer.Owner.Instance, p.local.Index, p.remote.Index} }
	var fresh, suspects []pair
	for _, p := range candidates(local, offer.NICs, c.options.Affinity) {
		if when, ok := d.failed.Load(key(p)); ok && time.Since(when.(time.Time)) < Retry {
			suspects = append(suspects, p)
		} else {
			fresh = append(fresh, p)
		}
	}
	if len(fresh)+len(suspects) == 0 {
		return unavailable("no NIC here can reach one of the owner's: see rdma_peer_device_affinity, and their link layers")
	}

	var problems []string
	for start := time.Now(); len(c.rails) == 0 && len(fresh)+len(suspects) > 0 && time.Since(start) < searchTime; {
		if len(fresh) == 0 {
			fresh, suspects = suspects, nil
		}
		var picked []pair
		picked, fresh = pick(fresh, limit)
		rails, errs := make([]*rail, len(picked)), make([]error, len(picked))
		var trying sync.WaitGroup
		for i, p := range picked {
			trying.Go(func() {
				defer panics.Catch(&errs[i])
				rails[i], errs[i] = c.connectRail(ctx, p)
			})
		}
		trying.Wait()
		c.rails = slices.DeleteFunc(rails, func(r *rail) bool { return r == nil })
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		select {
		case <-c.caller.Ended(): // the pairs are not to blame
			return link.ErrHungUp
		default:
		}
		for i, p := range picked {
			if errs[i] != nil {
				d.failed.Store(key(p), time.Now())
				problems = append(problems, fmt.Sprintf("%v: %v", p, errs[i]))
			}
		}
	}
	if len(c.rails) == 0 {
		return unavailable("%s", strings.Join(problems, ", "))
	}
	return nil
}

// call is a request to the owner. If that refuses, the error has its reason.
func (c *conn) call(ctx context.Context, method wire.Method, body []byte) ([]byte, error) {
	reply, err := c.caller.Call(ctx, method, body)
	if err != nil && len(reply) > 0 {
		err = fmt.Errorf("%w: %s", err, wire.Printable(string(reply)))
	}
	return reply, err
}

func (c *conn) connectRail(ctx context.Context, p pair) (*rail, error) {
	n := c.host.nics[p.local.Index]
	port, err := n.device.Port(n.Number, c.options.GIDIndex)
	if err == nil {
		_, err = n.registerFuncFor(c.gpu)
	}
	if err != nil {
		return nil, err
	}
	r := &rail{conn: c, nic: n, grants: map[uint32]grant{}}
	if r.qp, err = n.device.NewInitiator(port, queueDepth); err != nil {
		return nil, err
	}
	if r.page, err = n.device.NewPage(2*ibv.PageSize, ibv.LocalWrite); err != nil {
		destroy(r.qp)
		return nil, err
	}
	body, err := c.call(ctx, wire.ConnectMethod, (&wire.Connection{NIC: p.remote.Index, Endpoint: r.qp.Endpoint}).Append(nil))
	if err == nil {
		r.remote, err = wire.ParseConnection(body)
	}
	if err == nil {
		err = r.qp.Connect(r.remote.Endpoint)
	}
	if err == nil {
		err = r.probe(ctx)
	}
	if err != nil {
		r.free()
		return nil, err
	}
	r.maxMessage = uint64(min(port.MaxMessage, r.remote.MaxMessage, maxMessage))
	return r, nil
}

// probe writes a full packet of random bytes to the owner's page, and reads it back.
// If it cannot write, it reads what the page starts with.
func (r *rail) probe(ctx context.Context) error {
	sent, received := r.page.Bytes[:ibv.PageSize], r.page.Bytes[ibv.PageSize:]
	write := r.readOneByte(r.remote.PageAddress, r.remote.PageKey)
	write.Size = ibv.PageSize
	read := write
	write.Write, read.Fence, read.Local = true, true, read.Local+ibv.PageSize
	requests := []ibv.Request{write, read}
	if _, _ = rand.Read(sent); r.readsOnly() { // that never fails
		fill(sent, &wire.Connection{NIC: r.remote.NIC, Endpoint: r.qp.Endpoint})
		requests = requests[1:]
	}
	err := postAndWait(ctx, r.qp, requests...)
	if err == nil && !bytes.Equal(sent, received) {
		return cuda.ErrChanged
	}
	return err
}

func fill(page []byte, with *wire.Connection) {
	for half := with.Append(nil); len(page) > 0; {
		page = page[copy(page, half):]
	}
}

// postAndWait posts a chain on a queue pair that has no other, and waits for it.
func postAndWait(ctx context.Context, qp *ibv.QueuePair, requests ...ibv.Request) error {
	if err := qp.Post(requests, 0); err != nil {
		return err
	}
	for start := time.Now(); time.Since(start) < probeTimeout && ctx.Err() == nil; {
		switch done, err := qp.Await(nil, 0, 20*time.Millisecond); {
		case err != nil:
			return err
		case len(done) > 0:
			return done[0].Err
		}
	}
	return ibv.ErrNoAnswer
}
