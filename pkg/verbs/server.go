package verbs

import (
	"context"
	"errors"
	"math/rand/v2"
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
)

// Server is the owner's side.
type Server struct {
	host    *Host
	regions *region.Table
	allowed func() bool

	mu       sync.Mutex
	exposed  map[wire.BufferID]*exposed
	nextIOVA uint64
}

// exposed is one buffer's registrations, made on first use.
//
// Devices recycle keys and holders cache them. But no iova is used twice, so an
// old key names at worst a region in which its address is out of bounds.
type exposed struct {
	iova uint64

	mu       sync.Mutex
	byDevice map[*ibv.Device]*ibv.Region
}

// NewServer serves the regions for as long as allowed says so.
func NewServer(host *Host, regions *region.Table, allowed func() bool) *Server {
	// A random start, so that knowing a key is not enough.
	return &Server{host: host, regions: regions, allowed: allowed, exposed: map[wire.BufferID]*exposed{}, nextIOVA: 1<<48 + rand.Uint64N(1<<61)}
}

// Publish implements [region.Exporter].
func (s *Server) Publish(*region.Region) error { return nil }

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
	for _, registered := range e.byDevice {
		if registered.Close() != nil {
			return false
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.exposed, r.ID)
	return true
}

// grant registers a region, on which the caller has a lease.
func (s *Server) grant(r *region.Region, n *nic) (wire.Grant, error) {
	device, address, size := n.device, transport.AddressOf(r.Data), uint64(len(r.Data))
	s.mu.Lock()
	e := s.exposed[r.ID]
	if e == nil {
		iova := (s.nextIOVA/iovaAlignment+1)*iovaAlignment + uint64(address)%iovaAlignment
		e = &exposed{iova: iova, byDevice: map[*ibv.Device]*ibv.Region{}}
		s.exposed[r.ID], s.nextIOVA = e, iova+size
	}
	s.mu.Unlock()

	e.mu.Lock()
	defer e.mu.Unlock()
	if e.byDevice[device] == nil {
		access := ibv.RemoteRead | ibv.Relaxed
		if r.Access&wire.Writable != 0 {
			access |= ibv.RemoteWrite
		}
		registered, err := n.pin(r.GPU, address, size, e.iova, access)
		if err != nil {
			return wire.Grant{Status: wire.Unregistered}, err
		}
		e.byDevice[device] = registered
	}
	return wire.Grant{Access: r.Access, Key: e.byDevice[device].RemoteKey, Address: e.iova, Size: size}, nil
}

// Service connects queue pairs and hands out keys.
func (s *Server) Service() link.Service {
	return link.Service{Fenced: true, Serve: func(stream *link.Stream) {
		if !s.allowed() {
			refuse := func(context.Context, []byte) (wire.Status, []byte) { return wire.RouteOff, nil }
			link.Answer(stream, map[wire.Method]link.Method{wire.ListMethod: refuse}, 1, 0)
			return
		}
		session := &session{Server: s}
		defer session.close()
		link.Answer(stream, map[wire.Method]link.Method{
			wire.ListMethod: session.list, wire.ConnectMethod: session.connect, wire.ResolveMethod: session.resolve,
		}, maxOpenRequests, wire.MaxBody)
	}}
}

// session is what an owner keeps for one holder's stream.
type session struct {
	*Server
	gpu atomic.Pointer[cuda.Device] // that of the buffers which it is for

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
	qp, page, err := s.newTarget(n)
	if err == nil {
		fill(page.Bytes, &theirs)
		err = qp.Connect(theirs.Endpoint)
	}
	if err != nil {
		return refusal(err)
	}
	return wire.OK, (&wire.Connection{NIC: theirs.NIC, Endpoint: qp.Endpoint, PageAddress: page.Address, PageKey: page.RemoteKey}).Append(nil)
}

func (s *session) newTarget(n *nic) (*ibv.QueuePair, *ibv.Page, error) {
	port, err := n.device.Port(n.Number, s.host.options().GIDIndex)
	if err != nil {
		return nil, nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.queues) == maxQueuePairs {
		return nil, nil, errors.New("too many queue pairs for one holder")
	}
	qp, err := n.device.NewTarget(port)
	if err != nil {
		return nil, nil, err
	}
	s.queues = append(s.queues, qp)
	page, err := n.device.NewPage(ibv.PageSize, ibv.RemoteRead|ibv.RemoteWrite)
	if err != nil {
		return nil, nil, err
	}
	s.pages = append(s.pages, page)
	return qp, page, nil
}

func (s *session) resolve(_ context.Context, body []byte) (_ wire.Status, reply []byte) {
	if len(body)%wire.RangeSize != 1 || len(body) > 1+wire.MaxGrants*wire.RangeSize || int(body[0]) >= len(s.host.nics) {
		return wire.BadRequest, nil
	}
	var reason string
	for ranges := body[1:]; len(ranges) > 0; ranges = ranges[wire.RangeSize:] {
		want := wire.ParseRange(ranges)
		r, status := s.regions.Acquire(&wire.Range{ID: want.ID, Key: want.Key}, wire.Read, wire.Verbs)
		grant := wire.Grant{Status: status}
		if r != nil {
			var err error
			if grant, err = s.grant(r, s.host.nics[body[0]]); err != nil {
				reason = err.Error()
			}
			r.Release()
		}
		reply = grant.Append(reply)
	}
	return wire.OK, append(reply, reason...)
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
