package rdma

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/wire"
)

// Drop revokes a buffer, from its owner or any holder. When it succeeds, no
// transfer touches that memory again. It also succeeds if the buffer was
// dropped already or its owner has exited.
func (m *Manager) Drop(ctx context.Context, b Buffer) error {
	return run(ctx, func() (*Transfer, error) { return m.StartDrop(b, NoTimeout) })
}

// StartDrop is [Manager.Drop] without the wait. If it times out, the error names
// the holders that are in the way. The owner goes on waiting for them, and releases the
// memory then.
func (m *Manager) StartDrop(b Buffer, timeout time.Duration) (*Transfer, error) {
	return m.StartDropAll([]Buffer{b}, timeout)
}

// StartDropAll drops several buffers as one transfer.
func (m *Manager) StartDropAll(buffers []Buffer, timeout time.Duration) (*Transfer, error) {
	var subject transfer.Subject
	for _, b := range buffers {
		switch h := &b.handle; {
		case h.Owner == nil:
			return nil, errZeroBuffer
		case h.Access&wire.View != 0:
			return nil, invalid("cannot drop a slice: drop the buffer that it came from, or expose the part as a buffer of its own")
		case h.Access&wire.Droppable == 0 && !m.Owns(b):
			return nil, invalid("cannot drop a read-only buffer: only its owner %s can", h.Owner)
		}
		subject.Add("drop", b.handle.Owner)
	}
	t, err := m.newTransfer(len(buffers), timeout)
	if err != nil {
		return nil, err
	}
	spawn := func(index int, wait func(context.Context) error) {
		owner := buffers[index].handle.Owner
		t.core.Spawn(func(ctx context.Context) []fault.Failure {
			err := wait(ctx)
			if err == nil {
				return nil
			}
			return []fault.Failure{t.core.Failure(index, "drop", owner, err)}
		})
	}
	s := m.server.Load()
	var own []*region.Region
	var indexes []int // of own
	for index := range buffers {
		h := &buffers[index].handle
		if !s.is(h.Owner) {
			peer, want := m.link(h.Owner).Peer, h.Range
			spawn(index, func(ctx context.Context) error { return dropRemote(ctx, peer, &want) })
		} else if r, status := s.find(&h.Range); r != nil {
			own, indexes = append(own, r), append(indexes, index)
		} else if status != wire.OK {
			spawn(index, func(context.Context) error { return status.Err() })
		}
	}
	if len(own) > 0 {
		s.regions.DropAll(own)
	}
	for i, r := range own {
		if !isClosed(r.Released()) {
			spawn(indexes[i], func(ctx context.Context) error { return s.awaitRelease(ctx, r) })
		}
	}
	t.core.DetachAs(subject)
	return t, nil
}

// askHoldersTimeout is how long a drop that has timed out waits to hear who held it up.
const askHoldersTimeout = 200 * time.Millisecond

// dropRemote asks another process to drop its buffer.
func dropRemote(ctx context.Context, p *link.Peer, want *wire.Range) error {
	request := want.Append(nil)
	_, err := p.Call(ctx, wire.DropMethod, request)
	if fd.Exhausted(err) {
		_, err = p.CallOnReserve(ctx, wire.DropMethod, request)
	}
	if errors.Is(err, link.ErrGone) {
		return nil
	}
	if fault.KindOf(err) != fault.Timeout {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), askHoldersTimeout)
	defer cancel()
	reply, unanswered := p.CallIfConnected(ctx, wire.HoldersMethod, request)
	holders, garbled := wire.ParseHolders(reply)
	if unanswered != nil || garbled != nil {
		return err
	}
	return heldUp(err, holders, p.Owner)
}

// heldUp adds to a drop's error who is in its way.
func heldUp(err error, holders wire.Holders, owner *wire.Owner) error {
	if holders.Count == 0 {
		return err
	}
	var names []string
	for _, pid := range holders.PIDs {
		names = append(names, link.ProcessName(int(pid)))
	}
	if more := int(holders.Count) - len(names); more > 0 {
		names = append(names, fmt.Sprintf("and %d more", more))
	}
	return fmt.Errorf("%w: held up on %s by %s. The memory is released once each holder has finished with it, or has been killed",
		err, wire.Printable(owner.Host), strings.Join(names, ", "))
}

// find returns a buffer's region, or nil and OK if that has been released.
func (s *server) find(want *wire.Range) (*region.Region, wire.Status) {
	r := s.regions.Find(want.ID)
	if r != nil && !r.Key.Equal(&want.Key) {
		return nil, wire.Unknown
	}
	return r, wire.OK
}

// awaitRelease waits for a region that the caller has dropped.
func (s *server) awaitRelease(ctx context.Context, r *region.Region) error {
	if await(ctx, r.Released()) {
		return nil
	}
	return heldUp(context.Cause(ctx), s.holders(r), s.listener.Owner())
}

// holders returns who holds up a region's drop.
func (s *server) holders(r *region.Region) wire.Holders {
	pids := s.regions.Holders(r)
	holders := wire.Holders{Count: uint32(len(pids))}
	for _, pid := range pids[:min(len(pids), wire.MaxNamedHolders)] {
		holders.PIDs = append(holders.PIDs, uint32(pid))
	}
	return holders
}

// findRequested is find for the body of a control request.
func (s *server) findRequested(body []byte) (*region.Region, wire.Status) {
	if len(body) != wire.RangeSize {
		return nil, wire.BadRequest
	}
	want := wire.ParseRange(body)
	return s.find(&want)
}

func (s *server) answerDrop(body []byte, reply func(wire.Status, []byte)) (cancel func() bool) {
	switch r, status := s.findRequested(body); {
	case r == nil:
		reply(status, nil)
	case r.Access&wire.Droppable == 0:
		reply(wire.ReadOnly, nil)
	default:
		s.regions.Drop(r)
		return s.regions.AfterRelease(r, func() { reply(wire.OK, nil) })
	}
	return nil
}

func (s *server) answerHolders(body []byte, reply func(wire.Status, []byte)) (cancel func() bool) {
	var holders wire.Holders
	r, status := s.findRequested(body)
	if r != nil {
		holders = s.holders(r)
	}
	reply(status, holders.Append(nil))
	return nil
}
