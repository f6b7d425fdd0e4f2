// Package counter is atomics and signals, written once for all routes.
// They run on the owner's CPU, since a NIC's atomics are not atomic against a CPU's.
package counter

import (
	"container/heap"
	"encoding/binary"
	"maps"
	"math"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/usermem"
	"monarch_rdma/internal/wire"
)

// WordSize is the size and alignment of what an atomic acts on.
const WordSize = 8

// Store puts an old value into a user's memory, which may be on a GPU.
func Store(dst []byte, gpu *cuda.Device, old int64) error {
	if gpu != nil {
		return gpu.Copy(dst, binary.NativeEndian.AppendUint64(nil, uint64(old)))
	}
	if usermem.Touch(dst, true, func() { binary.NativeEndian.PutUint64(dst, uint64(old)) }) != nil {
		return transport.ErrLocalMemory
	}
	return nil
}

// NewWord returns the memory for a counter.
func NewWord() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(new(atomic.Int64))), WordSize) }

// replyRetention is how long an owner remembers a silent holder's last request. The holder
// stops repeating one well before.
const replyRetention = 10 * time.Minute

// Server is the owner's side.
type Server struct {
	regions *region.Table

	mu      sync.Mutex
	waiters map[wire.BufferID]*waiters // none is empty

	onGPU sync.Mutex // makes a copy out and back one step

	replying sync.Mutex
	last     map[wire.HolderID]lastRequest
	sweepAt  int
}

type lastRequest struct {
	id    uint64
	reply []byte
	when  time.Time
}

// NewServer serves the counters among the regions.
func NewServer(regions *region.Table) *Server {
	return &Server{
		regions: regions, waiters: map[wire.BufferID]*waiters{},
		last: map[wire.HolderID]lastRequest{},
	}
}

// Publish implements [region.Exporter].
func (s *Server) Publish(*region.Region) error { return nil }

// Revoke implements [region.Exporter]. It fails whoever is waiting.
func (s *Server) Revoke(batch []*region.Revocation) {
	for _, r := range batch {
		s.mu.Lock()
		due := s.takeDue(r.ID, math.MaxInt64)
		s.mu.Unlock()
		for _, w := range due {
			w.wake(0, wire.Unknown)
		}
	}
}

// withWord checks a request for a word, and calls f under a lease.
func (s *Server) withWord(want *wire.Range, writes bool, f func(word []byte)) wire.Status {
	r, status := s.regions.Acquire(want, wire.Read, 0)
	if r == nil {
		return status
	}
	defer r.Release()
	if want.Size < WordSize {
		return wire.OutOfBounds
	}
	word := r.Data[want.Offset:][:WordSize]
	switch {
	case writes && r.Access&(wire.Writable|wire.Countable) == 0:
		return wire.ReadOnly
	case transport.AddressOf(word)%WordSize != 0:
		return wire.Misaligned
	case r.GPU != nil:
		return s.withCopy(r.GPU, word, f)
	case usermem.Touch(word, true, func() { f(word) }) != nil:
		return wire.BadMemory
	}
	return wire.OK
}

// withCopy has f act on a word of a GPU's memory, atomically among holders but not kernels.
func (s *Server) withCopy(gpu *cuda.Device, word []byte, f func(word []byte)) wire.Status {
	s.onGPU.Lock()
	defer s.onGPU.Unlock()
	here := NewWord()
	err := gpu.Copy(here, word)
	if before := [WordSize]byte(here); err == nil {
		if f(here); [WordSize]byte(here) != before {
			err = gpu.Copy(word, here)
		}
	}
	if err != nil {
		return wire.GPUFailed
	}
	return wire.OK
}

// Apply does one atomic, and wakes whoever was waiting for its result.
func (s *Server) Apply(op *wire.Atomic) (old int64, status wire.Status) {
	status = s.withWord(&op.Word, true, func(word []byte) { old = transport.ApplyAtomic(word, op) })
	if status == wire.OK && !op.Swaps {
		s.announce(op.Word.ID, old+op.Operand)
	}
	return old, status
}

// Set gives a counter from [NewWord] a higher value. Its waiters are woken on another
// goroutine, so the caller may hold locks.
func (s *Server) Set(r *region.Region, value int64) {
	(*atomic.Int64)(unsafe.Pointer(&r.Data[0])).Store(value)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiters[r.ID] != nil {
		panics.Go(func() { s.announce(r.ID, value) })
	}
}

func (s *Server) announce(id wire.BufferID, value int64) {
	s.mu.Lock()
	due := s.takeDue(id, value)
	s.mu.Unlock()
	for _, w := range due {
		w.wake(value, wire.OK)
	}
}

// takeDue removes and returns the waiters that a value satisfies. The caller holds mu.
func (s *Server) takeDue(id wire.BufferID, value int64) (due []*waiter) {
	for all := s.waiters[id]; all != nil && all.Len() > 0 && (*all)[0].atLeast <= value; {
		due = append(due, (*all)[0])
		s.forget(id, (*all)[0])
	}
	return due
}

// forget reports whether w was still waiting. The caller holds mu.
func (s *Server) forget(id wire.BufferID, w *waiter) bool {
	if w.index < 0 {
		return false
	}
	all := s.waiters[id]
	heap.Remove(all, w.index)
	if all.Len() == 0 {
		delete(s.waiters, id)
	}
	return true
}

// Watch has wake called once, perhaps now, when a counter reaches a value or is
// dropped; unless cancel comes first and says so. wake must not block.
func (s *Server) Watch(counter *wire.Range, atLeast int64, wake func(int64, wire.Status)) (cancel func() bool) {
	w, value, id := &waiter{atLeast: atLeast, wake: wake, index: -1}, int64(0), counter.ID
	s.mu.Lock()
	status := s.withWord(counter, false, func(word []byte) { value = transport.ApplyAtomic(word, new(wire.Atomic)) })
	waits := status == wire.OK && value < atLeast
	if waits {
		if s.waiters[id] == nil {
			s.waiters[id] = new(waiters)
		}
		heap.Push(s.waiters[id], w)
	}
	s.mu.Unlock()
	if !waits {
		wake(value, status)
	}
	return func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.forget(id, w)
	}
}

// AnswerWait is the [link.Handler] that waits for a value. If time runs out
// first, its reply is empty.
func (s *Server) AnswerWait(body []byte, reply func(wire.Status, []byte)) (cancel func() bool) {
	request, err := wire.ParseWait(body)
	if err != nil {
		reply(wire.BadRequest, nil)
		return nil
	}
	var stopWatching func() bool
	var watching sync.WaitGroup // the timer may fire before stopWatching is set
	watching.Add(1)
	defer watching.Done()
	timer := time.AfterFunc(time.Duration(request.Nanoseconds), func() {
		watching.Wait()
		if stopWatching() {
			reply(wire.OK, nil)
		}
	})
	stopWatching = s.Watch(&request.Counter, request.AtLeast, func(value int64, status wire.Status) {
		timer.Stop()
		reply(status, wire.AppendValue(nil, value))
	})
	return func() bool {
		timer.Stop()
		return stopWatching()
	}
}

// Service applies atomics. A holder has one request open at a time, and repeats
// it after a cut, so remembering the last reply applies each at most once.
func (s *Server) Service() link.Service {
	return link.Service{Fenced: true, Eviction: link.Redialled, Serve: func(stream *link.Stream) {
		link.AnswerInTurn(stream, func(request wire.Message) (wire.Status, []byte) {
			stream.Busy()
			defer stream.Idle()
			return s.answerAtomics(request)
		})
	}}
}

func (s *Server) answerAtomics(message wire.Message) (_ wire.Status, reply []byte) {
	request, err := wire.ParseAtomics(message.Body)
	if err != nil || wire.Method(message.Code) != wire.AtomicMethod {
		return wire.BadRequest, nil
	}
	s.replying.Lock()
	defer s.replying.Unlock()
	switch last := s.last[request.Holder]; {
	case message.ID < last.id: // an old request that was delayed in the network
		return wire.BadRequest, nil
	case message.ID == last.id:
		return wire.OK, last.reply
	}
	applied := false
	for i := range request.All {
		old, status := s.Apply(&request.All[i])
		reply, applied = wire.AppendValue(append(reply, byte(status)), old), applied || status == wire.OK
	}
	if applied { // so that a peer with no key cannot fill the table
		s.remember(request.Holder, lastRequest{message.ID, reply, time.Now()})
	}
	return wire.OK, reply
}

func (s *Server) remember(holder wire.HolderID, last lastRequest) {
	if s.last[holder] = last; len(s.last) > s.sweepAt {
		maps.DeleteFunc(s.last, func(_ wire.HolderID, old lastRequest) bool { return last.when.Sub(old.when) > replyRetention })
		s.sweepAt = 2*len(s.last) + 64
	}
}
