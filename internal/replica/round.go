package replica

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"

	"monarch_rdma/internal/chain"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/wire"
)

// A peer is another replica, as a source.
type peer struct {
	wire.Source
	name   string
	client *link.Client
	blocks []bool // which of ours it has, or nil for all
}

func (p *peer) has(block int) bool { return p.blocks == nil || p.blocks[block] }

// peerError is a source's failure, which the fill goes round.
type peerError struct {
	peer  *peer
	cause error // not wrapped, since its kind says nothing of the owner
}

func (e *peerError) Error() string { return fmt.Sprintf("the replica in %s: %v", e.peer.name, e.cause) }

// blame returns err as the peer's, unless there is no peer or ctx has ended.
func (p *peer) blame(ctx context.Context, err error) error {
	if p == nil || ctx.Err() != nil {
		return err
	}
	return &peerError{p, err}
}

// join makes the fill one that shares, if it can.
func (f *fill) join(view *session.View) {
	if !f.share {
		return
	}
	first := &view.Ranks[0].Versions
	report := wire.Report{Gate: first.Range, Member: f.member, Layout: f.plan.layout, Host: link.Here(), Total: f.total}
	if slices.ContainsFunc(f.ranks, func(r rank) bool { return r.snapshot == nil }) {
		if !f.sharing.announced && first.HasModelService() && !first.HasSnapshots() {
			f.sharing.announced = true
			f.tell(first.Owner, wire.ReportMethod, report)
		}
		return
	}
	var name []byte
	for i, r := range view.Ranks {
		name = appendNumbers(append(name, r.Versions.Owner.Instance[:]...), int64(r.Versions.ID), f.stamps[i].Version)
		if f.ranks[i].base.ID != 0 {
			name = appendNumbers(append(name, '-'), f.baseStamps[i].Version)
		}
	}
	report.Round = xxh3.Hash(name) | 1
	f.offer = f.startOffering(f.target, f.ranks, report)
}

// tell sends the owner a request in the background, and does not care what comes of it.
func (r *Replica) tell(owner *wire.Owner, method wire.Method, report wire.Report) {
	client := r.host.Blocks(owner)
	panics.Go(func() {
		ctx, stop := context.WithTimeout(context.Background(), time.Second)
		defer stop()
		_, _ = call(ctx, client, method, report.Append(nil))
	})
}

// report returns the sources. While they are those that are known, it waits a while first.
func (f *fill) report(ctx context.Context, known, failed uint64) (wire.Sources, error) {
	report := f.offer.report
	f.mu.Lock()
	report.Done, report.Starved, report.Known, report.Failed = f.arrived, f.starved, known, failed
	f.mu.Unlock()
	body, err := call(ctx, f.host.Blocks(f.ranks[0].owner), wire.ReportMethod, report.Append(nil))
	if err != nil {
		return wire.Sources{}, err
	}
	sources, err := wire.ParseSources(body)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.members = int(sources.Members)
	return sources, err
}

var (
	errNewSources = errors.New("the owner has named other sources")
	errFilled     = errors.New("every block has landed")
)

// maxFailures is how many sources may fail in a row before the rest comes from the owner.
const maxFailures = 3

// runShared fills from the sources that the owner names, and from others whenever it does.
func (f *fill) runShared(ctx context.Context) error {
	began := time.Now()
	sources, err := f.report(ctx, 0, 0)
	f.noteRoundTrip(began)
	for failures := 0; err == nil; {
		before := f.arrived
		err = f.runFrom(ctx, &sources, failures >= maxFailures)
		failure, isPeers := errors.AsType[*peerError](err)
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case errors.Is(err, errFilled):
			// The others only go on sooner for hearing of it.
			ctx, stop := context.WithTimeout(ctx, chain.Interval)
			defer stop()
			_, _ = f.report(ctx, 0, 0)
			return nil
		case errors.Is(err, errNewSources):
			err = nil
		case isPeers:
			f.host.Log(slog.LevelInfo, "a replica goes round %v", failure)
			if f.arrived-before > f.total/100 {
				failures = 0
			}
			failures++
			sources, err = f.report(ctx, 0, failure.peer.Member)
		}
	}
	return err
}

// runFrom fills from some sources, or alone from the owner. It returns errFilled, a failure, or
// errNewSources once it has replaced them.
func (f *fill) runFrom(ctx context.Context, sources *wire.Sources, alone bool) error {
	group, ctx := errgroup.WithContext(ctx)
	spawn := func(work func() error) {
		group.Go(func() (err error) {
			defer panics.Catch(&err)
			return work()
		})
	}
	named := sources.All
	if alone {
		named = nil
	}
	spawn(func() error {
		for {
			known := sources.Digest
			next, err := f.report(ctx, known, 0)
			if err != nil {
				return err
			}
			if *sources = next; next.Digest != known && !alone {
				return errNewSources
			}
		}
	})
	spawn(func() error {
		peers, err := f.meet(ctx, named)
		if err != nil {
			return err
		}
		for _, p := range peers {
			spawn(func() error { return f.watch(ctx, p) })
		}
		if err := f.takeAll(ctx, f.plan.waves[0], peers); err != nil {
			return err
		}
		return errFilled
	})
	return group.Wait()
}

var errSilent = errors.New("it has not answered")

// overlap asks which of some blocks a peer's layout has.
func (f *fill) overlap(ctx context.Context, p *peer, blocks []block, patience time.Duration) ([]byte, error) {
	request := wire.Take{Contact: p.Contact.Range, Round: f.offer.round}
	for i := range blocks {
		request.IDs = append(request.IDs, blocks[i].id)
	}
	bounded, stop := context.WithTimeoutCause(ctx, patience, errSilent)
	defer stop()
	reply, err := call(bounded, p.client, wire.OverlapMethod, request.Append(nil))
	if err == nil && len(reply) != len(blocks) {
		err = fmt.Errorf("%w: %d answers for %d blocks", wire.ErrProtocol, len(reply), len(blocks))
	}
	if err != nil {
		return nil, p.blame(ctx, err)
	}
	return reply, nil
}

// firstPatience is for a request that may have to connect first.
const firstPatience = 2 * chain.Silence

// watch fails as soon as a peer is silent, or has gone on to another version.
func (f *fill) watch(ctx context.Context, p *peer) error {
	for first := true; ; first = false {
		patience, began := chain.Silence-chain.Interval, time.Now()
		if first {
			patience = firstPatience
		}
		if _, err := f.overlap(ctx, p, nil, patience); err != nil {
			return err
		}
		f.noteRoundTrip(began)
		if err := link.Pause(ctx, chain.Interval); err != nil {
			return err
		}
	}
}

// meet returns the sources that have enough of our blocks to be worth depending on.
func (f *fill) meet(ctx context.Context, sources []wire.Source) (peers []*peer, err error) {
	for _, source := range sources {
		p := &peer{Source: source, name: source.Contact.Owner.String(), client: f.host.Blocks(source.Contact.Owner)}
		if source.Layout == f.plan.layout {
			return append(peers, p), nil
		}
		key := [2]uint64{f.plan.layout, source.Layout}
		var known bool
		if p.blocks, known = f.sharing.overlaps[key]; !known {
			if p.blocks, err = f.sharedWith(ctx, p); err != nil {
				return nil, err
			}
			if len(f.sharing.overlaps) == maxOverlaps || f.sharing.overlaps == nil {
				f.sharing.overlaps = map[[2]uint64][]bool{}
			}
			f.sharing.overlaps[key] = p.blocks
		}
		if p.blocks != nil {
			peers = append(peers, p)
		}
	}
	return peers, nil
}

// maxOverlaps is how many other layouts a replica remembers.
const maxOverlaps = 256

// sharedWith returns which of our blocks a peer has, or nil if that is under a sixteenth of the bytes.
func (f *fill) sharedWith(ctx context.Context, p *peer) ([]bool, error) {
	var has []bool
	var bytes int64
	for blocks := range slices.Chunk(f.plan.blocks, wire.MaxBlockIDs) {
		reply, err := f.overlap(ctx, p, blocks, firstPatience)
		if err != nil {
			return nil, err
		}
		for i, answer := range reply {
			if has = append(has, answer != 0); answer != 0 {
				bytes += blocks[i].size()
			}
		}
	}
	if bytes < f.total/16 {
		return nil, nil
	}
	return has, nil
}
