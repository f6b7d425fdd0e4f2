package ipc

import (
	"sync"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// loans is what one of a holder's GPUs has mapped of one owner's memory.
type loans struct {
	stream  *link.Stream
	gpu     *cuda.Device
	own     *cuda.Device // the owner's GPU if the owner is this process, which cannot map what it already has
	writing sync.Mutex
	mapping sync.Mutex // keeps Close from coming between a mapping and its record; taken before mu

	mu       sync.RWMutex         // shared by copies
	byBuffer map[wire.Range]*loan // by name; nil once the stream has ended
	segments map[uint64]*segment  // by base, which the owner cannot reuse while it is lent
	// Unmapping may wait for this process's kernels, so it is not done under mu.
	closing   sequence // of what the owner may not free before, and the returns that follow
	unmapping sequence // of the rest
}

// loan is a buffer that has been asked for.
type loan struct {
	answered chan struct{} // closed once it has an error, or all of its segments
	err      error

	address, size uint64 // in the owner
	access        wire.Access
	segments      []*segment // end to end
}

type segment struct {
	base       uint64 // in the owner
	memory     []byte
	unmap      func()
	keepsPages bool // see [cuda.Share.KeepsPages]
	users      int
}

func (s *segment) end() uint64 { return s.base + uint64(len(s.memory)) }

func nameOf(r wire.Range) wire.Range { return wire.Range{ID: r.ID, Key: r.Key} }

func unavailable(format string, args ...any) error {
	return fault.Errorf(fault.Unavailable, format, args...)
}

// borrow returns each operation's loan, and asks for all the new ones together.
func (l *loans) borrow(ops []transport.Op) []*loan {
	all := make([]*loan, len(ops))
	var requests []byte
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byBuffer == nil {
		return nil
	}
	for i := range ops {
		name := nameOf(ops[i].Remote)
		if l.byBuffer[name] == nil {
			l.byBuffer[name] = &loan{answered: make(chan struct{})}
			requests = (&wire.Message{Code: uint8(wire.BorrowMethod), Body: name.Append(nil)}).Append(requests)
		}
		all[i] = l.byBuffer[name]
	}
	l.post(requests)
	return all
}

// post never waits, since the owner may be waiting for this end to read.
func (l *loans) post(messages []byte) {
	if len(messages) > 0 {
		panics.Go(func() {
			l.writing.Lock()
			defer l.writing.Unlock()
			_, _ = l.stream.Write(messages) // a failure ends the reading too
		})
	}
}

func returnOf(name wire.Range) []byte {
	return (&wire.Message{Code: uint8(wire.ReturnMethod), Body: name.Append(nil)}).Append(nil)
}

// receive acts on one message.
func (l *loans) receive() error {
	message, err := wire.ReadMessage(l.stream)
	if err != nil {
		return err
	}
	return l.act(message)
}

func (l *loans) act(message wire.Message) error {
	if len(message.Body) < wire.RangeSize {
		return wire.ErrProtocol
	}
	name := nameOf(wire.ParseRange(message.Body))
	if message.Code == uint8(wire.OK) {
		return l.accept(name, message.Body)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch message.Code {
	case uint8(wire.Unregistered): // remembered until its recall
		l.fail(l.byBuffer[name], unavailable("the owner cannot share its memory: %s", wire.Printable(string(message.Body[wire.RangeSize:]))))
	case wire.Recall:
		l.forget(name, wire.Unknown.Err())
		l.closing.then(func() { l.post(returnOf(name)) })
	default:
		l.forget(name, wire.Status(message.Code).Err())
	}
	return nil
}

// accept maps the next segment of a loan.
func (l *loans) accept(name wire.Range, body []byte) error {
	next, err := wire.ParseLoan(body)
	share := cuda.Share{Handle: next.Handle, Fabric: next.Fabric, File: -1}
	if err == nil && next.File {
		if share.File, err = l.stream.ReceiveFD(); err == nil {
			defer fd.Close(share.File)
		}
	}
	if err != nil {
		return err
	}
	l.mapping.Lock()
	defer l.mapping.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	k := l.byBuffer[name]
	if k == nil || isClosed(k.answered) {
		return nil
	}
	if len(k.segments) == 0 {
		k.address, k.size, k.access = next.Buffer.Offset, next.Buffer.Size, next.Access
	}
	s := l.segments[next.Base]
	if last := len(k.segments) - 1; last < 0 && next.Base > k.address || last >= 0 && next.Base != k.segments[last].end() || s != nil && s.end() != next.Base+next.Size {
		return wire.ErrProtocol
	}
	if s == nil {
		if s, err = l.mapSegment(share, next.Base, next.Size); err != nil {
			l.fail(k, unavailable("cannot map the owner's memory: %w", err))
			return nil
		}
		l.segments[s.base] = s
	}
	s.users++
	if k.segments = append(k.segments, s); s.end() >= k.address+k.size {
		close(k.answered)
	}
	return nil
}

// mapSegment lets go of mu meanwhile, so that copies go on.
func (l *loans) mapSegment(share cuda.Share, base, size uint64) (s *segment, err error) {
	if l.own != nil {
		return &segment{base: base, memory: cuda.Memory(base, size), unmap: func() {}}, nil
	}
	l.mu.Unlock()
	defer l.mu.Lock()
	s = &segment{base: base, keepsPages: share.KeepsPages()}
	s.memory, s.unmap, err = l.gpu.Map(share, size)
	return s, err
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// fail starts unmapping what a loan alone was using. The caller holds mu.
func (l *loans) fail(k *loan, why error) {
	if k == nil {
		return
	}
	for _, s := range k.segments {
		if s.users--; s.users > 0 {
			continue
		}
		delete(l.segments, s.base)
		if s.keepsPages {
			l.unmapping.then(s.unmap)
		} else {
			l.closing.then(s.unmap)
		}
	}
	if k.segments, k.err = nil, why; !isClosed(k.answered) {
		close(k.answered)
	}
}

func (l *loans) forget(name wire.Range, why error) {
	l.fail(l.byBuffer[name], why)
	delete(l.byBuffer, name)
}

// forgetAll returns a channel that is closed once the owner may free all that it has lent.
func (l *loans) forgetAll() <-chan struct{} {
	l.mapping.Lock()
	defer l.mapping.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	for name := range l.byBuffer {
		l.forget(name, transport.ErrAgain)
	}
	l.byBuffer = nil
	return l.closing.then(func() {})
}

// Close returns every loan, and ends the stream.
func (l *loans) Close() {
	<-l.forgetAll()
	if l.writing.TryLock() { // without this, the owner only waits a little longer
		var all sock.Vector
		all.Add(returnOf(wire.Range{}))
		l.stream.TrySend(&all)
		l.writing.Unlock()
	}
	l.stream.Close()
}
