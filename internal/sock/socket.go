// Package sock is stream sockets without package net, for three reasons.
//
// Payload moves by blocking system calls on the caller's own thread, which
// halves a round trip. Only the kernel touches users' memory, so a bad address
// is an error and never a signal. And a forked child inherits nothing.
//
// A wait that outlasts parkAfter parks its goroutine and frees its thread.
package sock

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/racehint"
	"monarch_rdma/internal/spin"
)

// parkAfter is how long a transfer waits in the kernel before it parks.
const parkAfter = 20 * time.Millisecond

// Socket is a listening or connected stream socket. One goroutine may read
// while another writes, and any may call Shutdown or Close.
type Socket struct {
	down atomic.Bool

	inUse sync.RWMutex // shared by each system call, exclusive for Close
	fd    int          // -1 once closed

	parked parking
}

func open(create func() (int, error)) (*Socket, error) {
	if err := startPoller(); err != nil {
		return nil, err
	}
	n, err := fd.Open(create)
	if err != nil {
		return nil, err
	}
	return &Socket{fd: n}, nil
}

// use calls f with the descriptor, which cannot be closed meanwhile.
func (s *Socket) use(f func(fd int) error) error {
	s.inUse.RLock()
	defer s.inUse.RUnlock()
	if s.down.Load() {
		return net.ErrClosed
	}
	return f(s.fd)
}

// retry calls f until it stops asking to wait, parking for events in between.
func (s *Socket) retry(events uint32, f func(fd int) error) error {
	for {
		switch err := s.use(f); err {
		case unix.EINTR:
		case unix.EAGAIN:
			if err := s.park(events); err != nil {
				return err
			}
		default:
			return err
		}
	}
}

// Read implements [io.Reader]. It holds no thread while it waits.
func (s *Socket) Read(p []byte) (n int, err error) {
	defer racehint.Received()
	err = s.retry(unix.EPOLLIN, func(fd int) (err error) {
		n, _, err = unix.Recvfrom(fd, p, unix.MSG_DONTWAIT)
		return err
	})
	if err == nil && n == 0 && len(p) > 0 {
		err = io.EOF
	}
	return max(n, 0), err
}

// Write implements [io.Writer].
func (s *Socket) Write(p []byte) (int, error) {
	var v Vector
	v.Add(p)
	if err := s.Send(&v); err != nil {
		return 0, err
	}
	return len(p), nil
}

// AwaitHangup returns when either end has shut the socket down.
func (s *Socket) AwaitHangup() {
	for !s.ready(unix.POLLRDHUP, 0) {
		if s.park(unix.EPOLLRDHUP) != nil && !s.down.Load() {
			time.Sleep(parkAfter) // epoll is out of memory, and an early return would end leases
		}
	}
}

// ready polls for events. A socket that has failed is ready for anything.
func (s *Socket) ready(events int16, wait time.Duration) (ready bool) {
	err := s.use(func(fd int) error {
		limit := unix.NsecToTimespec(wait.Nanoseconds())
		n, _ := unix.Ppoll([]unix.PollFd{{Fd: int32(fd), Events: events}}, &limit, nil)
		ready = n > 0
		return nil
	})
	return ready || err != nil
}

// spinTime is how long Expect stays awake.
const spinTime = 50 * time.Microsecond

// Expect waits up to limit for input, on this thread, and returns how many
// bytes can be read without waiting.
func (s *Socket) Expect(limit time.Duration) (n int) {
	start := time.Now()
	if spin.Until(min(limit, spinTime), func() bool { n = s.unread(); return n > 0 }) {
		return n
	}
	if left := limit - time.Since(start); limit <= spinTime || left <= 0 || !s.ready(unix.POLLIN, left) {
		return 0
	}
	return s.unread()
}

func (s *Socket) unread() (n int) {
	_ = s.use(func(fd int) (err error) {
		n, err = unix.IoctlGetInt(fd, unix.SIOCINQ)
		return err
	})
	return n
}

// Down reports whether this end has shut the socket down.
func (s *Socket) Down() bool { return s.down.Load() }

// Shutdown makes every call on the socket fail, those under way included.
func (s *Socket) Shutdown() {
	s.inUse.RLock()
	if !s.down.Swap(true) {
		_ = unix.Shutdown(s.fd, unix.SHUT_RDWR)
	}
	s.inUse.RUnlock()
	s.parked.wakeAll()
}

// Close shuts the socket down and frees it. When it returns, no system call on
// it is running, so none touches the caller's memory.
func (s *Socket) Close() { s.close(false) }

// Abort is Close, but discards what the kernel has not sent yet, even on an accepted socket.
func (s *Socket) Abort() { s.close(true) }

func (s *Socket) close(discard bool) {
	s.Shutdown()
	s.inUse.Lock()
	defer s.inUse.Unlock()
	if s.fd < 0 {
		return
	}
	if discard {
		_ = discardOnClose(s.fd)
	}
	unwatch(s.fd)
	fd.Close(s.fd)
	s.fd = -1
}
