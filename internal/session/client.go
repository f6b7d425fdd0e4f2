package session

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/wire"
)

// Client is a holder's session with one owner: one stream, which all its reads share.
// Closing it gives up every place.
type Client struct {
	*link.Client
	peer      *link.Peer
	lastPlace atomic.Int64
}

// NewClient connects nothing yet.
func NewClient(peer *link.Peer) *Client {
	return &Client{Client: link.NewClient(peer, wire.ModelService, wire.MaxBody), peer: peer}
}

// errLostPlace means that the holder was evicted from a gate, or that what it was reading was
// replaced. The attempt starts again.
var errLostPlace = errors.New("the place at the gate was lost")

// retry calls attempt until it has not lost a place or a stream.
func retry[T any](ctx context.Context, attempt func() (T, error)) (result T, err error) {
	for backoff := new(link.Backoff); ; {
		if err := backoff.Wait(ctx); err != nil {
			return result, err
		}
		if result, err = attempt(); !errors.Is(err, errLostPlace) && !errors.Is(err, link.ErrHungUp) {
			return result, err
		}
	}
}

// inParallel calls f with each number below count. The first error cancels the rest.
func inParallel(ctx context.Context, count, atOnce int, f func(ctx context.Context, i int) error) error {
	if count == 1 {
		return f(ctx, 0)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(max(atOnce, 1))
	for i := range count {
		group.Go(func() (err error) {
			defer panics.Catch(&err)
			return f(ctx, i)
		})
	}
	return group.Wait()
}

func askState(ctx context.Context, caller *link.Caller, method wire.Method, body []byte) (wire.GateState, error) {
	reply, err := caller.Call(ctx, method, body)
	if err != nil {
		return wire.GateState{}, err
	}
	return wire.ParseGateState(reply)
}

// look returns the state of a gate, without taking a place there.
func (c *Client) look(ctx context.Context, versions *wire.Range) (wire.GateState, error) {
	caller, err := c.Connect(ctx)
	if err != nil {
		return wire.GateState{}, err
	}
	return askState(ctx, caller, wire.LookMethod, versions.Append(nil))
}

// pagesAtOnce is how many pages of a document are on their way together.
const pagesAtOnce = 32

// fetch returns a whole document. If it is replaced meanwhile, the error is errLostPlace.
func (c *Client) fetch(ctx context.Context, request wire.Fetch, limit int64) ([]byte, error) {
	caller, err := c.Connect(ctx)
	if err != nil {
		return nil, err
	}
	fetchPage := func(ctx context.Context, offset int64) (wire.Page, error) {
		one := request
		one.Offset = offset
		reply, err := caller.Call(ctx, wire.FetchMethod, one.Append(nil))
		if err != nil {
			return wire.Page{}, err
		}
		if len(reply) == 0 {
			return wire.Page{}, errLostPlace
		}
		return wire.ParsePage(reply, offset)
	}
	first, err := fetchPage(ctx, 0)
	if err != nil || first.Size <= wire.PageSize {
		return first.Text, err
	}
	if first.Size > limit {
		return nil, fmt.Errorf("%w: a document of %d bytes", wire.ErrProtocol, first.Size)
	}
	document := make([]byte, first.Size)
	copy(document, first.Text)
	return document, inParallel(ctx, int((first.Size-1)/wire.PageSize), pagesAtOnce, func(ctx context.Context, i int) error {
		offset := int64(i+1) * wire.PageSize
		page, err := fetchPage(ctx, offset)
		if err == nil && page.Size != first.Size {
			return fmt.Errorf("%w: the pages of a document disagree on its size", wire.ErrProtocol)
		}
		copy(document[offset:], page.Text)
		return err
	})
}

// A visit is a holder's place at one gate, on one stream.
type visit interface {
	// enter asks for the place, or goes on waiting for it, until request.Wait has passed.
	enter(ctx context.Context, request wire.Enter) (wire.GateState, error)
	// start says that a writer is about to write.
	start(ctx context.Context) (wire.GateState, error)
	// exit is a [wire.Exit]. The visit can enter again.
	exit(ctx context.Context, writes int64) (wire.GateState, error)
	// abandon gives the place up, if it is still held, without waiting.
	abandon()
	// lost is closed when the stream has ended.
	lost() <-chan struct{}
}

// visit returns one to the gate of those versions.
func (c *Client) visit(ctx context.Context, versions *wire.Handle) (visit, error) {
	if !versions.HasModelService() {
		v := &gateVisit{peer: c.peer, versions: versions.Range}
		return v, v.dial(ctx)
	}
	caller, err := c.Connect(ctx)
	return &modelVisit{caller: caller, versions: versions.Range, place: c.lastPlace.Add(1), snapshots: versions.HasSnapshots()}, err
}

// modelVisit is a visit by the model service.
type modelVisit struct {
	caller   *link.Caller
	versions wire.Range
	place    int64
	held     bool

	snapshots bool        // the gate serves them
	pinned    wire.Pinned // what such a gate last said to enter
}

func (v *modelVisit) enter(ctx context.Context, request wire.Enter) (wire.GateState, error) {
	request.Gate, request.Place, v.held = v.versions, v.place, true
	if !v.snapshots {
		return askState(ctx, v.caller, wire.EnterMethod, request.Append(nil))
	}
	reply, err := v.caller.Call(ctx, wire.PinMethod, request.Append(nil))
	if err == nil {
		v.pinned, err = wire.ParsePinned(reply)
	}
	return v.pinned.GateState, err
}

func (v *modelVisit) start(ctx context.Context) (wire.GateState, error) {
	return askState(ctx, v.caller, wire.StartMethod, wire.AppendValue(nil, v.place))
}

func (v *modelVisit) exit(ctx context.Context, writes int64) (wire.GateState, error) {
	state, err := askState(ctx, v.caller, wire.ExitMethod, (&wire.Exit{Place: v.place, Writes: writes}).Append(nil))
	v.held = err != nil
	return state, err
}

// exitTimeout is how long an owner has to acknowledge that a place has been abandoned.
const exitTimeout = 5 * time.Second

func (v *modelVisit) abandon() {
	if !v.held {
		return
	}
	panics.Go(func() {
		ctx, stop := context.WithTimeout(context.Background(), exitTimeout)
		defer stop()
		if _, err := v.exit(ctx, 0); err != nil {
			v.caller.Close() // ending the stream gives the place up too
		}
	})
}

func (v *modelVisit) lost() <-chan struct{} { return v.caller.Ended() }

// hashes returns those of some entries. The place has to be inside.
func (v *modelVisit) hashes(ctx context.Context, entries []int64) (hashes []uint64, err error) {
	for ; len(entries) > 0; entries = entries[min(len(entries), wire.MaxDigests):] {
		request := wire.Digest{Place: v.place, Entries: entries[:min(len(entries), wire.MaxDigests)]}
		reply, err := v.caller.Call(ctx, wire.DigestMethod, request.Append(nil))
		if err != nil {
			return nil, err
		}
		if len(reply) == 0 {
			return nil, errLostPlace
		}
		some, err := wire.ParseHashes(reply, len(request.Entries))
		if err != nil {
			return nil, err
		}
		hashes = append(hashes, some...)
	}
	return hashes, nil
}
