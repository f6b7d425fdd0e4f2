package link

import (
	"bytes"
	"container/list"
	"crypto/tls"
	"errors"
	"io"
	"math"
	"net"
	"os"
	"sync"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/wire"
)

const (
	// helloTimeout is how long a connection may take to say what it wants.
	helloTimeout = 5 * time.Second
	// When more than maxHandshakes connections, or a quarter of the process's descriptors, have
	// yet to say hello, the oldest is closed. If it was a real holder's, that dials again.
	maxHandshakes = 256
)

// A Service serves the streams of one kind.
type Service struct {
	// Serve runs until the stream ends. The listener closes the stream.
	Serve func(*Stream)
	// Fenced is set if the streams carry writes. A holder's new epoch shuts its
	// older ones down, and is acknowledged only after Serve has returned.
	Fenced bool
	// Eviction says whether the streams give way when descriptors are short.
	Eviction Eviction
}

// Listener accepts all of an owner's streams, on TCP and on a unix socket.
type Listener struct {
	owner    *wire.Owner
	alias    wire.Alias
	identity *tls.Config
	services map[wire.Service]Service
	local    *sock.Socket // the unix socket
	tcp      tcpPorts
	running  sync.WaitGroup
	budget   *budget

	mu         sync.Mutex
	handshakes list.List // of *Stream, oldest first
	fenced     map[wire.HolderID]map[*Stream]chan struct{}
	bans       bans
	serving    map[*Stream]wire.Service
}

// Listen opens a listener under a new identity, and starts serving.
func Listen(b Binding, services map[wire.Service]Service) (*Listener, error) {
	l := &Listener{
		owner:    &wire.Owner{Site: Here(), PID: uint32(os.Getpid()), Host: hostname(), Encrypts: b.Encrypt},
		services: services,
		budget:   newBudget(),
		fenced:   map[wire.HolderID]map[*Stream]chan struct{}{},
		serving:  map[*Stream]wire.Service{},
	}
	l.owner.Instance, l.identity = newIdentity()
	l.alias = l.owner.Instance.Alias()
	local, _, err := sock.Listen(unixAddress(l.owner.Instance))
	if err != nil {
		return nil, fault.Errorf(fault.Failed, "cannot listen on a unix socket: %w", err)
	}
	l.local = local
	if err := l.tcp.start(b, l.owner, func(s *sock.Socket) { l.spawn(func() { l.accept(s, false) }) }); err != nil {
		l.Close()
		return nil, err
	}
	fd.Reserve()
	l.spawn(func() { l.accept(local, true) })
	return l, nil
}

// Owner describes this listener for handles. Its addresses follow the host's.
func (l *Listener) Owner() *wire.Owner { return l.tcp.owner.Load() }

// Close ends every stream, and returns when their services have.
func (l *Listener) Close() {
	l.local.Close()
	l.tcp.close()
	l.budget.close()
	l.running.Wait()
}

func (l *Listener) spawn(f func()) {
	l.running.Add(1)
	panics.Go(func() {
		defer l.running.Done()
		f()
	})
}

func (l *Listener) accept(door *sock.Socket, unix bool) {
	// While there is no room, callers wait in the kernel's backlog, in order.
	const pause = 20 * time.Millisecond
	for {
		socket, err := door.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			if fd.Exhausted(err) && door.Pending() {
				l.budget.reclaim(true)
				fd.FreeReserve() // the caller may want to drop a buffer
			}
			time.Sleep(pause)
			continue
		}
		s := newStream(socket, unix)
		if !l.budget.add(s) {
			socket.Close()
			return
		}
		l.spawn(func() {
			defer fd.Reserve()
			defer l.budget.remove(s)
			defer socket.Close()
			l.serve(s)
		})
		for l.budget.full() {
			l.budget.reclaim(false)
			time.Sleep(pause)
		}
	}
}

func (l *Listener) serve(s *Stream) {
	hello, err := l.awaitHello(s)
	if err != nil {
		return
	}
	s.Holder, s.Epoch, s.FenceHolder = hello.Holder, hello.Epoch, func() { l.fence(hello.Holder, math.MaxUint64) }
	s.BanHolder = func() { l.ban(hello.Holder) }
	service, known := l.services[hello.Service]
	welcome := wire.Welcome{Version: wire.Version, Instance: l.owner.Instance}
	switch {
	case hello.Target != l.alias:
		welcome.Verdict, welcome.Instance = wire.OtherProcess, wire.Instance{}
	case l.owner.Encrypts && !s.Unix && !s.encrypted():
		welcome.Verdict = wire.NeedsTLS
	case hello.Oldest > wire.Version || hello.Newest < wire.Version:
		welcome.Verdict = wire.OtherVersion
	case !known:
		welcome.Verdict = wire.NoService
	default:
		if service.Fenced {
			defer l.register(hello.Holder, s)()
			if l.banned(hello.Holder) {
				welcome.Verdict = wire.NoService
			}
		}
		l.fence(hello.Holder, hello.Epoch)
	}
	// A stream that there is no room for is still welcomed: a holder would take a refusal as final.
	if _, err := s.Write(welcome.Append(nil)); err == nil && welcome.Verdict == wire.Accepted && l.budget.admit(s, service.Eviction) {
		defer l.list(s, hello.Service)()
		service.Serve(s)
	}
}

func (l *Listener) list(s *Stream, service wire.Service) (remove func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.serving[s] = service
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.serving, s)
	}
}

// Callers returns, for each holder, the service of each stream that it has open.
func (l *Listener) Callers() map[wire.HolderID][]wire.Service {
	l.mu.Lock()
	defer l.mu.Unlock()
	callers := map[wire.HolderID][]wire.Service{}
	for s, service := range l.serving {
		callers[s.Holder] = append(callers[s.Holder], service)
	}
	return callers
}

func (l *Listener) awaitHello(s *Stream) (wire.Hello, error) {
	defer time.AfterFunc(helloTimeout, s.Shutdown).Stop()
	l.mu.Lock()
	place := l.handshakes.PushBack(s)
	if l.handshakes.Len() > min(maxHandshakes, max(fd.Limit()/4, 1)) {
		l.handshakes.Remove(l.handshakes.Front()).(*Stream).Shutdown()
	}
	l.mu.Unlock()
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.handshakes.Remove(place)
	}()

	first := make([]byte, 1)
	if _, err := io.ReadFull(s, first); err != nil {
		return wire.Hello{}, err
	}
	if first[0] == tlsHandshake && !s.Unix {
		if err := s.encrypt(tls.Server, l.identity, first); err != nil {
			return wire.Hello{}, err
		}
		first = nil
	}
	return wire.ReadHello(io.MultiReader(bytes.NewReader(first), s))
}

// register makes a stream subject to its holder's later epochs, until leave.
func (l *Listener) register(holder wire.HolderID, s *Stream) (leave func()) {
	left := make(chan struct{})
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.fenced[holder] == nil {
		l.fenced[holder] = map[*Stream]chan struct{}{}
	}
	l.fenced[holder][s] = left
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if delete(l.fenced[holder], s); len(l.fenced[holder]) == 0 {
			delete(l.fenced, holder)
		}
		close(left)
	}
}

// fence returns when no stream of an earlier epoch can write any more.
//
// Epochs need not be remembered: a holder sends nothing before its welcome,
// and nothing new on a stream whose epoch it has left.
func (l *Listener) fence(holder wire.HolderID, epoch uint64) {
	var stale []chan struct{}
	l.mu.Lock()
	for s, left := range l.fenced[holder] {
		if s.Epoch < epoch {
			s.Shutdown()
			stale = append(stale, left)
		}
	}
	l.mu.Unlock()
	for _, left := range stale {
		<-left
	}
}
