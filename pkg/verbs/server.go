package verbs

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

const (
	maxOpenRequests = 16
	maxQueuePairs   = 128 // for one holder
	// An iova agrees with its address within a huge page, so a device can map those whole.
	iovaAlignment = 2 << 20
	// Buffers' iovas start above any address, so proofs have to try one as high.
	firstIOVA, provingIOVA = 1 << 48, 1 << 61
)

// Server is the owner's side.
type Server struct {
	host    *Host
	regions *region.Table
	allowed func() bool

	mu       sync.Mutex
	exposed  map[wire.BufferID]*exposed
	nextIOVA uint64

	early earlyQueue
}

// exposed is one buffer's registrations, made on first use.
//
// Devices recycle keys and holders cache them. But no iova is used twice, so an
// old key names at worst a region in which its address is out of bounds.
type exposed struct {
	iova uint64

	mu      sync.Mutex
	regions map[deviceSpan]*ibv.Region
}

type deviceSpan struct {
	device *ibv.Device
	span
}

// NewServer serves the regions for as long as allowed says so.
func NewServer(host *Host, regions *region.Table, allowed func() bool) *Server {
	// A random start, so that knowing a key is not enough.
	return &Server{host: host, regions: regions, allowed: allowed, exposed: map[wire.BufferID]*exposed{}, nextIOVA: firstIOVA + rand.Uint64N(provingIOVA)}
}

// Revoke implements [region.Exporter]. The device aborts what is in flight.
func (s *Server) Revoke(batch []*region.Revocation) {
	for _, r := range batch {
		if !s.deregister(r.Region) {
			r.Postpone()
		}
	}
}

// deregister reports whether no device can reach the region any more.
func (s *Server) deregister(r *region.Region) bool {
	s.mu.Lock()
	e := s.exposed[r.ID]
	s.mu.Unlock()
	if e == nil {
		return true
	}
	if r.Leased() { // perhaps being registered
		return false
	}
	for _, registered := range e.regions {
		if registered.Close() != nil {
			return false
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.exposed, r.ID)
	return true
}

// reserve returns iovas that have never been used. The caller holds s.mu.
func (s *Server) reserve(address uintptr, size uint64) uint64 {
	iova := (s.nextIOVA/iovaAlignment+1)*iovaAlignment + uint64(address)%iovaAlignment
	s.nextIOVA = iova + size
	return iova
}

// grant registers a part of a region, on which the caller has a lease.
func (s *Server) grant(r *region.Region, n *nic, part span) (wire.Grant, error) {
	address, size := transport.AddressOf(r.Data), uint64(len(r.Data))
	s.mu.Lock()
	e := s.exposed[r.ID]
	if e == nil {
		e = &exposed{iova: s.reserve(address, size), regions: map[deviceSpan]*ibv.Region{}}
		s.exposed[r.ID] = e
	}
	s.mu.Unlock()

	key := deviceSpan{n.device, part}
	defer s.host.registrar.lock(e, key)()
	e.mu.Lock()
	registered := e.regions[key]
	e.mu.Unlock()
	if registered == nil {
		access := ibv.RemoteRead | ibv.Relaxed
		if r.Access&wire.Writable != 0 {
			access |= ibv.RemoteWrite
		}
		var err error
		if registered, err = n.pin(r.GPU, address+uintptr(part.offset), part.size, e.iova+part.offset, access); err != nil {
			return wire.Grant{Status: wire.Unregistered}, err
		}
		e.mu.Lock()
		e.regions[key] = registered
		e.mu.Unlock()
	}
	return wire.Grant{Access: r.Access, Key: registered.RemoteKey, Address: e.iova, Size: size}, nil
}

// grantWindow is grant for a holder's range, which names a window or, with no size, the whole buffer.
func (s *Server) grantWindow(want wire.Range, n *nic) (wire.Grant, error) {
	r, status := s.regions.Acquire(&wire.Range{ID: want.ID, Key: want.Key}, wire.Read, wire.Verbs)
	if r == nil {
		return wire.Grant{Status: status}, nil
	}
	defer r.Release()
	size := uint64(len(r.Data))
	switch {
	case want.Size == 0:
		return s.grant(r, n, span{0, size})
	case !validWindow(want.Offset, want.Size):
		return wire.Grant{Status: wire.BadRequest}, nil
	case want.Offset >= size:
		return wire.Grant{Status: wire.OutOfBounds}, nil
	}
	return s.grant(r, n, windowAt(want.Offset, want.Size, size))
}

// Service connects queue pairs and hands out keys.
func (s *Server) Service() link.Service {
	return link.Service{Fenced: true, Serve: func(stream *link.Stream) {
		if !s.allowed() {
			refuse := func(context.Context, []byte) (wire.Status, []byte) { return wire.RouteOff, nil }
			link.Answer(stream, map[wire.Method]link.Method{wire.ListMethod: refuse}, 1, 0)
			return
		}
		session := &session{Server: s, stream: stream}
		s.host.addUser(session)
		defer s.host.users.remove(session)
		defer session.close()
		link.Answer(stream, map[wire.Method]link.Method{
			wire.ListMethod: session.list, wire.ConnectMethod: session.connect, wire.ResolveMethod: session.resolve,
		}, maxOpenRequests, wire.MaxBody)
	}}
}

// session is what an owner keeps for one holder's stream.
type session struct {
	*Server
	stream *link.Stream
	gpu    atomic.Pointer[cuda.Device] // that of the buffers which it is for

	mu     sync.Mutex
	queues []*ibv.QueuePair
	pages  []*ibv.Page
}

func refusal(err error) (wire.Status, []byte) { return wire.Unregistered, []byte(err.Error()) }

func (s *session) list(_ context.Context, body []byte) (wire.Status, []byte) {
	if len(body) != 1 {
		return wire.BadRequest, nil
	}
	s.gpu.Store(cuda.Opened(wire.GPU(body[0])))
	options := s.host.options()
	usable, down := s.host.usable(options, s.gpu.Load())
	if len(usable) == 0 && down != nil {
		return refusal(down)
	}
	return wire.OK, (&wire.Offer{MaxNICs: uint8(min(options.MaxNICs, maxNICs)), NICs: usable}).Append(nil)
}

func (s *session) connect(_ context.Context, body []byte) (wire.Status, []byte) {
	theirs, err := wire.ParseConnection(body)
	if err != nil || int(theirs.NIC) >= len(s.host.nics) {
		return wire.BadRequest, nil
	}
	n := s.host.nics[theirs.NIC]
	if _, err := n.registerFuncFor(s.gpu.Load()); err != nil {
		return refusal(err)
	}
	reply, err := s.answer(n, &theirs, wire.PathAfterConnection(body))
	if err != nil {
		return refusal(err)
	}
	return wire.OK, reply
}

// answer connects a queue pair to the holder's, and describes it.
func (s *session) answer(n *nic, theirs *wire.Connection, path *wire.Path) (_ []byte, err error) {
	port, err := n.port(s.host.options())
	if err != nil {
		return nil, err
	}
	qp, err := n.newQueuePair(func() (*ibv.QueuePair, error) { return n.device.NewTarget(port) })
	if err != nil {
		return nil, err
	}
	var page *ibv.Page
	defer func() {
		if err != nil {
			destroy(qp)
			if page != nil {
				page.Close()
			}
		}
	}()
	s.Server.mu.Lock()
	iova := s.reserve(0, ibv.PageSize) // so that the probe tries one like a buffer's
	s.Server.mu.Unlock()
	if page, err = n.device.NewPageAt(ibv.PageSize, iova, ibv.RemoteRead|ibv.RemoteWrite); err != nil {
		return nil, err
	}
	fill(page.Bytes, theirs)
	qp.Agree(path)
	if err := qp.Connect(theirs.Endpoint); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.queues) == maxQueuePairs {
		return nil, errors.New("too many queue pairs for one holder")
	}
	s.queues, s.pages = append(s.queues, qp), append(s.pages, page)
	ours := wire.Connection{NIC: theirs.NIC, Endpoint: qp.Endpoint, PageAddress: page.Address, PageKey: page.RemoteKey}
	return qp.Path.Append(ours.Append(nil)), nil
}

func (s *session) resolve(ctx context.Context, body []byte) (_ wire.Status, reply []byte) {
	if len(body)%wire.RangeSize != 1 || len(body) > 1+wire.MaxGrants*wire.RangeSize || int(body[0]) >= len(s.host.nics) {
		return wire.BadRequest, nil
	}
	n, ranges := s.host.nics[body[0]], body[1:]
	grants := slices.Repeat([]wire.Grant{{Status: wire.Unregistered}}, len(ranges)/wire.RangeSize)
	errs := s.host.registrar.each(ctx, len(grants), func(i int) (err error) {
		grants[i], err = s.grantWindow(wire.ParseRange(ranges[i*wire.RangeSize:]), n)
		return err
	})
	for i := range grants {
		reply = grants[i].Append(reply)
	}
	if err := cmp.Or(errs...); err != nil {
		reply = append(reply, err.Error()...)
	}
	return wire.OK, reply
}

// hear ends the stream if one of its ports has gone, which tells the holder long before its device would.
func (s *session) hear(e ibv.Event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.ContainsFunc(s.queues, e.Breaks) {
		s.stream.Shutdown()
	}
}

func (s *session) close() {
	for _, qp := range s.queues {
		destroy(qp)
	}
	for _, page := range s.pages {
		page.Close()
	}
}

// destroy returns only when the queue pair can touch no memory.
func destroy(qp *ibv.QueuePair) {
	for qp.Close() != nil {
		time.Sleep(100 * time.Millisecond)
	}
}
