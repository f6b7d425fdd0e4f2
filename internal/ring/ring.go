// Package ring is a byte stream between two processes of one host, through
// shared memory. Each side copies with its own CPU, so the two copies overlap,
// and neither needs the kernel's permission to touch the other's memory.
//
// A unix socket passes the file, wakes a side that has gone to sleep, and tells
// of the other's end. Nothing in the file is trusted.
package ring

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/memfd"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/racehint"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/spin"
)

const (
	size = 4 << 20 // of each direction: more than a core's own cache, from which the other is slow to take lines
	step = 256 << 10
	// The file is a page of two controls, and then the bytes of each direction.
	page     = 4096
	fileSize = page + 2*size
	// longFrame is only reached by a transfer that would not stay in the cache.
	longFrame = 3 << 20
	// spinTime is how long a side waits awake.
	spinTime = 100 * time.Microsecond
)

// control is one direction's counters, on cache lines of their own.
type control struct{ written, taken counter }

type counter struct {
	bytes   atomic.Uint64 // since the start
	awaited atomic.Uint32 // the other side is asleep until this changes
	_       [116]byte
}

// end is this process's end of one direction.
type end struct {
	ours, theirs *counter
	data         []byte
	at           uint64 // our own count, whatever the file says
	slack        uint64 // how far ahead of theirs it may be
	bell         chan struct{}
}

var errCorrupt = errors.New("the peer has corrupted the ring")

// Ring is one side. One goroutine may send while another receives.
type Ring struct {
	socket  *sock.Socket
	out, in end
	hungUp  chan struct{}

	inUse  sync.RWMutex // shared by each call, exclusive for Close
	mapped []byte
}

// Offer makes a ring, and passes it to the [Accept] at the other end of a unix socket.
func Offer(socket *sock.Socket) (*Ring, error) {
	file, err := memfd.Create("ring", fileSize)
	if err != nil {
		return nil, err
	}
	defer fd.Close(file)
	if err := socket.SendFD(file); err != nil {
		return nil, err
	}
	return open(socket, file, 0)
}

// Accept takes the ring of an [Offer].
func Accept(socket *sock.Socket) (*Ring, error) {
	file, err := socket.ReceiveFD()
	if err != nil {
		return nil, err
	}
	defer fd.Close(file)
	return open(socket, file, 1)
}

func open(socket *sock.Socket, file, side int) (*Ring, error) {
	mapped, err := memfd.Map(file, 0, fileSize, true)
	if err != nil {
		return nil, err
	}
	controls := (*[2]control)(unsafe.Pointer(&mapped[0]))
	out, in := &controls[side], &controls[1-side]
	r := &Ring{
		socket: socket, mapped: mapped, hungUp: make(chan struct{}),
		out: end{&out.written, &out.taken, mapped[page+side*size:][:size], 0, size, make(chan struct{}, 1)},
		in:  end{&in.taken, &in.written, mapped[page+(1-side)*size:][:size], 0, 0, make(chan struct{}, 1)},
	}
	panics.Go(r.listen)
	return r, nil
}

// listen passes each byte from the socket on to whichever end may be asleep.
func (r *Ring) listen() {
	defer close(r.hungUp)
	for rings := make([]byte, 64); ; {
		if _, err := r.socket.Read(rings); err != nil {
			return
		}
		for _, bell := range []chan struct{}{r.out.bell, r.in.bell} {
			select {
			case bell <- struct{}{}:
			default:
			}
		}
	}
}

// Close follows the socket's shutdown, and frees the ring.
func (r *Ring) Close() {
	r.inUse.Lock()
	defer r.inUse.Unlock()
	if r.mapped != nil {
		_ = unix.Munmap(r.mapped)
		r.mapped = nil
	}
}

// ready returns how many bytes the end can move now. It is above size only if the peer lies.
func (e *end) ready() uint64 { return e.theirs.bytes.Load() + e.slack - e.at }

// spin waits awake until the end is ready, for limit at most.
func (r *Ring) spin(e *end, limit time.Duration) uint64 {
	spin.Until(limit, func() bool { return e.ready() != 0 || r.socket.Down() })
	return e.ready()
}

// window waits for the next bytes that an end can move. What the peer sent before
// it hung up can still be had.
func (r *Ring) window(e *end) ([]byte, error) {
	for ended := false; !r.socket.Down(); {
		ready := e.ready()
		if ready == 0 {
			ready = r.spin(e, spinTime)
		}
		switch at := e.at % size; {
		case ready > size:
			return nil, errCorrupt
		case ready > 0:
			return e.data[at:][:min(ready, size-at, step)], nil
		case ended:
			return nil, io.EOF
		}
		if e.theirs.awaited.Store(1); e.ready() == 0 {
			select {
			case <-e.bell:
			case <-r.hungUp:
				ended = true
			}
		}
	}
	return nil, net.ErrClosed
}

// pass hands the next window to move, and then to the peer as much of it as that has used.
func (r *Ring) pass(e *end, move func(window []byte) (int, error)) (int, error) {
	r.inUse.RLock()
	defer r.inUse.RUnlock()
	window, err := r.window(e)
	if err != nil {
		return 0, err
	}
	racehint.Received()
	n, err := move(window)
	racehint.Sending()
	e.at += uint64(n)
	if e.ours.bytes.Store(e.at); e.ours.awaited.Load() != 0 && e.ours.awaited.Swap(0) != 0 {
		var bell sock.Vector
		bell.Add([]byte{0})
		r.socket.TrySend(&bell) // if the socket is full, the peer has wake-ups waiting already
	}
	return n, err
}

func (r *Ring) Read(p []byte) (int, error) {
	return r.pass(&r.in, func(window []byte) (int, error) { return copy(p, window), nil })
}

func (r *Ring) Write(p []byte) (int, error) {
	var v sock.Vector
	if v.Add(p); v.Done() {
		return 0, nil
	}
	return len(p), r.Send(&v)
}

// Send is [sock.Socket.Send].
func (r *Ring) Send(v *sock.Vector) (err error) {
	for err == nil && !v.Done() {
		_, err = r.pass(&r.out, v.CopyTo)
	}
	return err
}

// Receive is [sock.Socket.Receive].
func (r *Ring) Receive(v *sock.Vector) (err error) {
	long := v.Left(longFrame) == longFrame
	fill := func(window []byte) (int, error) { return v.CopyFrom(window, long) }
	for err == nil && !v.Done() {
		_, err = r.pass(&r.in, fill)
	}
	return err
}

// TrySend is [sock.Socket.TrySend].
func (r *Ring) TrySend(v *sock.Vector) {
	for !v.Done() && r.await(&r.out, 0) > 0 {
		if _, err := r.pass(&r.out, v.CopyTo); err != nil {
			return
		}
	}
}

// Expect is [sock.Socket.Expect].
func (r *Ring) Expect(limit time.Duration) int { return r.await(&r.in, min(limit, spinTime)) }

func (r *Ring) await(e *end, limit time.Duration) int {
	r.inUse.RLock()
	defer r.inUse.RUnlock()
	if r.socket.Down() {
		return 0
	}
	return int(min(r.spin(e, limit), size))
}
