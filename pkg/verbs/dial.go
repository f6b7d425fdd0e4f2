package verbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

const (
	maxRails = 16
	// No new round of pairs is tried after searchTime.
	searchTime = 3 * time.Second
	// Retry is how long a path that has failed is passed over, unless a recheck finds it mended.
	Retry = 5 * time.Minute
)

func unavailable(format string, args ...any) error {
	return fault.Errorf(fault.Unavailable, format, args...)
}

// NewDialer returns the holder's side, for memory in those two places.
func NewDialer(host *Host, gpus transport.GPUs) transport.Dialer {
	return func(ctx context.Context, peer *link.Peer) (transport.Conn, error) {
		d := &dialer{host: host, gpus: gpus, peer: peer, history: host.historyOf(peer.Owner, gpus)}
		for {
			c, err := d.dial(ctx)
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
	host    *Host
	gpus    transport.GPUs
	peer    *link.Peer
	history *history
}

// open returns a conn that has no rails yet.
func (d *dialer) open(ctx context.Context, options *Options) (*conn, error) {
	stream, err := d.peer.Dial(ctx, wire.VerbsService, link.AnyPath)
	if err != nil {
		return nil, err
	}
	return newConn(d.host, options, d.gpus, d.peer, stream), nil
}

func (d *dialer) dial(ctx context.Context) (*conn, error) {
	options := d.host.options()
	local, down := d.host.usable(options, cuda.Opened(d.gpus.Local))
	if len(local) == 0 {
		return nil, unavailable("this process has no NIC to use: %w", down)
	}
	c, err := d.open(ctx, options)
	if err != nil {
		return nil, err
	}
	setUp, cancel := context.WithTimeoutCause(ctx, options.InitTimeout,
		unavailable("no queue pair after %v (rdma_qp_init_timeout)", options.InitTimeout))
	defer cancel()
	pairs, limit, err := d.list(setUp, c, local)
	var problems []string
	if err == nil {
		problems, err = d.search(setUp, c, pairs, limit)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	whole := down == nil && len(improvements(pairs, c.pairs(), limit)) == 0
	c.recheck = d.newRecheck(c, d.history.connected(options, len(c.rails), whole))
	d.announce(c, problems)
	c.endWhenIdle()
	d.host.addUser(c)
	panics.Go(func() {
		<-c.caller.Ended()
		c.Close()
		d.host.users.remove(c)
	})
	return c, nil
}

// list returns the pairs that may work, best first, and how many may be used at once.
func (d *dialer) list(ctx context.Context, c *conn, local []wire.NIC) (pairs []pair, limit int, _ error) {
	body, err := c.call(ctx, wire.ListMethod, []byte{byte(d.gpus.Remote)})
	if err != nil {
		return nil, 0, err
	}
	offer, err := wire.ParseOffer(body)
	if err != nil {
		return nil, 0, unavailable("%w", err)
	}
	if pairs = candidates(local, offer.NICs, c.options.Affinity); len(pairs) == 0 {
		return nil, 0, unavailable("no NIC here can reach one of the owner's: see rdma_peer_device_affinity, and their link layers")
	}
	return pairs, min(cmp.Or(c.options.MaxNICs, maxRails), cmp.Or(int(offer.MaxNICs), maxRails), maxRails), nil
}

// search tries the best pairs together, and others only if none of them works.
// It returns what was wrong with those that failed.
func (d *dialer) search(ctx context.Context, c *conn, pairs []pair, limit int) (problems []string, _ error) {
	fresh, suspects := d.history.sort(pairs)
	for start := time.Now(); len(c.rails) == 0 && len(fresh)+len(suspects) > 0 && time.Since(start) < searchTime; {
		if len(fresh) == 0 {
			fresh, suspects = suspects, nil
		}
		var picked []pair
		picked, fresh = pick(fresh, limit)
		// Half of the owner's limit, since it keeps those of pairs that have failed.
		errs := c.connectRails(ctx, picked, maxQueuePairs/2/len(picked), func(p pair, anyWorks bool) bool {
			return d.history.passedRecheck(p) || !anyWorks && !d.host.HasFallback()
		})
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		select {
		case <-c.caller.Ended(): // the pairs are not to blame
			return nil, link.ErrHungUp
		default:
		}
		for i, p := range picked {
			if d.history.dialled(p, errs[i]); errs[i] != nil {
				problems = append(problems, fmt.Sprintf("%v: %v", p, errs[i]))
			}
		}
	}
	if len(c.rails) == 0 {
		return nil, &noRails{unavailable("%s", strings.Join(problems, ", ")), d.newRecheck(nil, d.history.connected(c.options, 0, false))}
	}
	return problems, nil
}

// connectRails gives the conn the rails that work, with up to that many queue pairs each. A probe
// goes on past its timeout while patient says so, until the device itself gives up.
func (c *conn) connectRails(ctx context.Context, pairs []pair, queues int, patient func(p pair, anyWorks bool) bool) []error {
	rails, errs := make([]*rail, len(pairs)), make([]error, len(pairs))
	var anyWorks atomic.Bool
	var trying sync.WaitGroup
	for i, p := range pairs {
		trying.Go(func() {
			defer panics.Catch(&errs[i])
			rails[i], errs[i] = c.connectRail(ctx, p, queues, func() bool { return patient(p, anyWorks.Load()) })
			if errs[i] == nil {
				anyWorks.Store(true)
			}
		})
	}
	trying.Wait()
	c.rails = slices.DeleteFunc(rails, func(r *rail) bool { return r == nil })
	for i, r := range c.rails {
		c.queues, c.byOwner = append(c.queues, r.queues...), append(c.byOwner, i)
	}
	slices.SortFunc(c.byOwner, func(a, b int) int { return cmp.Compare(c.rails[a].remote.Index, c.rails[b].remote.Index) })
	return errs
}

func (c *conn) pairs() (pairs []pair) {
	for _, r := range c.rails {
		pairs = append(pairs, r.pair)
	}
	return pairs
}

// announce logs the rails, unless they are as they last were.
func (d *dialer) announce(c *conn, problems []string) {
	var rails []string
	for _, i := range c.byOwner {
		r := c.rails[i]
		if rails = append(rails, r.String()); r.lacks != nil {
			problems = append(problems, fmt.Sprintf("a further queue pair from %v: %v", r.pair, r.lacks))
		}
	}
	line, level := strings.Join(rails, ", "), slog.LevelInfo
	if !d.history.changed(line) {
		return
	}
	if len(problems) > 0 {
		line, level = line+"; but not "+strings.Join(problems, ", "), slog.LevelWarn
	}
	to := d.peer.Owner.String()
	if d.gpus != (transport.GPUs{}) {
		to = fmt.Sprintf("%v of %s from %v", d.gpus.Remote, to, d.gpus.Local)
	}
	d.host.Log(level, "the ibverbs rails to %s are %s", to, line)
}

// call is a request to the owner. If that refuses, the error has its reason.
func (c *conn) call(ctx context.Context, method wire.Method, body []byte) ([]byte, error) {
	reply, err := c.caller.Call(ctx, method, body)
	if err != nil && len(reply) > 0 {
		err = fmt.Errorf("%w: %s", err, wire.Printable(string(reply)))
	}
	return reply, err
}
