package shm

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/memfd"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/uncached"
	"monarch_rdma/internal/usermem"
	"monarch_rdma/internal/wire"
)

// mappedConn is a holder's mappings of one owner's segments.
type mappedConn struct {
	session

	// These are guarded by inUse.
	grants   map[uint32]mappedGrant // by slot, so they never outgrow the owner's table
	mappings map[mappingKey][]byte
	slots    map[mappingKey]map[uint32]struct{} // of the grants in each mapping

	mu      sync.Mutex
	lastID  uint64
	asked   map[uint64]*segmentRequest // nil once the stream has ended
	waiting map[*transport.Job]context.CancelFunc
	writing sync.Mutex
}

type mappingKey struct {
	segment  uint64
	writable bool
}

type mappedGrant struct {
	id      wire.BufferID
	key     wire.Key
	mapping mappingKey
	bytes   []byte
}

// segmentRequest is a request for one buffer's segment.
type segmentRequest struct {
	buffer   wire.Range
	answered chan struct{}
	err      error
}

func (c *mappedConn) handshake() error {
	c.grants, c.mappings = map[uint32]mappedGrant{}, map[mappingKey][]byte{}
	c.slots = map[mappingKey]map[uint32]struct{}{}
	c.asked, c.waiting = map[uint64]*segmentRequest{}, map[*transport.Job]context.CancelFunc{}
	return c.receiveLeases()
}

// watch reads replies until the stream ends, and then unmaps everything.
func (c *mappedConn) watch() {
	for c.receive() == nil {
		continue
	}
	c.fail(c.gone())
	c.unmap(slices.Collect(maps.Keys(c.mappings))...) // which only this goroutine changes
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, q := range c.asked {
		q.err = c.gone()
		close(q.answered)
	}
	c.asked = nil
}

func (c *mappedConn) unmap(keys ...mappingKey) {
	c.inUse.Lock()
	defer c.inUse.Unlock()
	for _, key := range keys {
		for slot := range c.slots[key] {
			if c.grants[slot].mapping == key { // unless a later buffer has the slot
				delete(c.grants, slot)
			}
		}
		if mapped := c.mappings[key]; mapped != nil {
			_ = unix.Munmap(mapped)
		}
		delete(c.mappings, key)
		delete(c.slots, key)
	}
}

func (c *mappedConn) receive() error {
	message, err := wire.ReadMessage(c.stream)
	if err != nil {
		return err
	}
	if message.Code == wire.SegmentFreed {
		c.unmap(mappingKey{message.ID, false}, mappingKey{message.ID, true})
		return nil
	}
	c.mu.Lock()
	q := c.asked[message.ID]
	delete(c.asked, message.ID)
	c.mu.Unlock()
	if q == nil {
		return wire.ErrProtocol
	}
	defer close(q.answered)
	if q.err = wire.Status(message.Code).Err(); q.err == nil {
		if err := c.accept(q.buffer, message.Body); err != nil {
			q.err = unavailable("cannot map the owner's memory: %w", err)
		}
	}
	return nil
}

func (c *mappedConn) accept(buffer wire.Range, body []byte) error {
	file, err := c.stream.ReceiveFD()
	if err != nil {
		return err
	}
	defer fd.Close(file)
	p, err := wire.ParsePlacement(body)
	if err != nil {
		return err
	}
	key := mappingKey{p.Segment, p.Access&wire.Writable != 0}
	c.inUse.Lock()
	defer c.inUse.Unlock()
	if c.mappings[key] == nil {
		mapped, err := memfd.Map(file, 0, int(p.SegmentSize), key.writable)
		if err != nil {
			return err
		}
		c.mappings[key], c.slots[key] = mapped, map[uint32]struct{}{}
	}
	if uint64(len(c.mappings[key])) != p.SegmentSize {
		return wire.ErrProtocol
	}
	c.slots[key][buffer.ID.Slot()] = struct{}{}
	c.grants[buffer.ID.Slot()] = mappedGrant{buffer.ID, buffer.Key, key, c.mappings[key][p.Offset:][:p.Size]}
	return nil
}

// grant returns a buffer's mapping, if that is known. The caller holds inUse.
func (c *mappedConn) grant(want *wire.Range) (mappedGrant, bool) {
	g, ok := c.grants[want.ID.Slot()]
	return g, ok && g.id == want.ID && g.key == want.Key
}

// missing returns the buffers of the operations that are not mapped yet.
func (c *mappedConn) missing(ops []transport.Op) (buffers map[wire.Range]error) {
	c.inUse.RLock()
	defer c.inUse.RUnlock()
	for i := range ops {
		if _, ok := c.grant(&ops[i].Remote); !ok {
			if buffers == nil {
				buffers = map[wire.Range]error{}
			}
			buffers[wire.Range{ID: ops[i].Remote.ID, Key: ops[i].Remote.Key}] = nil
		}
	}
	return buffers
}

// Fetch implements [transport.Mapper], in one round trip.
func (c *mappedConn) Fetch(ctx context.Context, ops []transport.Op) map[wire.Range]error {
	buffers := c.missing(ops)
	var questions []*segmentRequest
	var requests []byte
	c.mu.Lock()
	for buffer := range buffers {
		if buffers[buffer] = c.gone(); c.asked != nil {
			q := &segmentRequest{buffer: buffer, answered: make(chan struct{})}
			c.lastID++
			c.asked[c.lastID], questions = q, append(questions, q)
			requests = (&wire.Message{Code: uint8(wire.MapMethod), ID: c.lastID, Body: buffer.Append(nil)}).Append(requests)
		}
	}
	c.mu.Unlock()
	panics.Go(func() {
		c.writing.Lock()
		defer c.writing.Unlock()
		_, _ = c.stream.Write(requests) // a failure ends the watch too
	})
	for _, q := range questions {
		select {
		case <-q.answered:
			buffers[q.buffer] = q.err
		case <-ctx.Done():
			buffers[q.buffer] = context.Cause(ctx)
		}
	}
	return buffers
}

// mappedJob is the state of a job that had to ask the owner for segments.
type mappedJob struct {
	*mappedConn
	refused map[wire.Range]error
}

// Start implements [transport.Conn].
func (c *mappedConn) Start(job *transport.Job) {
	if c.missing(job.Ops) == nil {
		c.start(job, c)
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	c.mu.Lock()
	c.waiting[job] = cancel
	c.mu.Unlock()
	panics.Go(func() {
		defer c.Cancel(job)
		if job.Cause() == nil {
			c.start(job, mappedJob{c, c.Fetch(ctx, job.Ops)})
		}
	})
}

// Try implements [transport.Immediate].
func (c *mappedConn) Try(kind wire.Kind, op transport.Op, onHeap bool) bool {
	return c.withMemory(&op.Remote, kind, func(from []byte) bool {
		to := op.Local
		if kind == wire.Write {
			to, from = from, to
		}
		if onHeap {
			copy(to, from)
			return true
		}
		return usermem.Touch(op.Local, kind == wire.Read, func() { copy(to, from) }) == nil
	})
}

// Cancel implements [transport.Conn].
func (c *mappedConn) Cancel(job *transport.Job) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if cancel := c.waiting[job]; cancel != nil {
		cancel()
		delete(c.waiting, job)
	}
}

// Help implements [transport.Conn].
func (c *mappedConn) Help(job *transport.Job, limit time.Duration) { c.copiers.help(job, limit) }

func (c *mappedConn) copy(kind wire.Kind, call *call) error {
	return mappedJob{mappedConn: c}.copy(kind, call)
}

func (j mappedJob) copy(kind wire.Kind, call *call) error {
	return j.underLease(kind, call, func(want *wire.Range) (*entry, []byte, uintptr, error) {
		e, remote, err := j.check(want, kind)
		if errors.Is(err, errNotMapped) {
			// Without a refusal, a later buffer has taken the slot, or the segment has gone.
			if err = j.refused[wire.Range{ID: want.ID, Key: want.Key}]; err == nil {
				err = wire.Unknown.Err()
			}
		}
		return e, remote, 0, err
	}, func(todo []leased) error {
		for len(todo) > 0 {
			rows, local := nextRows(todo)
			if usermem.Touch(local, kind == wire.Read, func() { copyMapped(kind, rows, call.long) }) != nil {
				for _, piece := range rows {
					piece.Err = transport.ErrLocalMemory
				}
			}
			todo = todo[len(rows):]
		}
		return nil
	})
}

// nextRows returns the first pieces that are of one tensor and follow each other here, and their
// memory. Asking the kernel about that costs more than copying a short row does.
func nextRows(todo []leased) (rows []leased, local []byte) {
	count := 1
	for local = todo[0].Local(); count < len(todo); count++ {
		next := todo[count].Local()
		follows := transport.AddressOf(next) == transport.AddressOf(local)+uintptr(len(local)) && len(local)+len(next) <= cap(local)
		if !follows || todo[count].Op.Index != todo[0].Op.Index {
			break
		}
		local = local[:len(local)+len(next)]
	}
	return todo[:count], local
}

func copyMapped(kind wire.Kind, pieces []leased, long bool) {
	for _, piece := range pieces {
		to, from := piece.Local(), piece.mapped[piece.Skip:][:piece.Size]
		if kind == wire.Write {
			to, from = from, to
		}
		uncached.Copy(to, from, long)
	}
}

var errNotMapped = errors.New("not mapped")

func (c *mappedConn) check(want *wire.Range, kind wire.Kind) (*entry, []byte, error) {
	g, ok := c.grant(want)
	if !ok {
		return nil, nil, errNotMapped
	}
	e, err := c.entry(want.ID)
	switch {
	case err != nil:
		return nil, nil, err
	case !want.Within(uint64(len(g.bytes))):
		return nil, nil, wire.OutOfBounds.Err()
	case kind == wire.Write && !g.mapping.writable:
		return nil, nil, wire.ReadOnly.Err()
	}
	return e, g.bytes[want.Offset:][:want.Size], nil
}

// Atomic implements [transport.Mapper].
func (c *mappedConn) Atomic(op wire.Atomic) (old int64, applied bool) {
	applied = c.withMemory(&op.Word, wire.Write, func(word []byte) bool {
		if transport.AddressOf(word)%8 != 0 {
			return false
		}
		old = transport.ApplyAtomic(word, &op)
		return true
	})
	return old, applied
}

// withMemory calls f, under a lease, with the owner's bytes of one range, and returns its result.
// It reports false if the range is not mapped, or does not allow that kind of operation.
func (c *mappedConn) withMemory(want *wire.Range, kind wire.Kind, f func([]byte) bool) bool {
	c.inUse.RLock()
	defer c.inUse.RUnlock()
	if c.Broken() {
		return false
	}
	e, remote, err := c.check(want, kind)
	return err == nil && c.underLeaseOf(want.ID, e, func() bool { return f(remote) })
}
