package sock

import (
	"net"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/panics"
)

// poller wakes parked goroutines. Unlike Go's own, it watches a socket only
// while one is parked there, so a busy socket wakes no second thread; and it
// has a thread of its own, so copy loops on every core do not delay it.
var poller struct {
	sync.Mutex
	epoll   int
	watched map[int]*Socket // nil until started
}

func startPoller() error {
	poller.Lock()
	defer poller.Unlock()
	if poller.watched != nil {
		return nil
	}
	epoll, err := fd.Open(func() (int, error) { return unix.EpollCreate1(unix.EPOLL_CLOEXEC) })
	if err != nil {
		return err
	}
	poller.epoll, poller.watched = epoll, map[int]*Socket{}
	panics.Go(func() { poll(epoll) })
	return nil
}

func poll(epoll int) {
	events := make([]unix.EpollEvent, 64)
	for {
		n, err := unix.EpollWait(epoll, events, -1)
		if err != nil && err != unix.EINTR {
			return // the host closed a descriptor that was not its own
		}
		for _, event := range events[:max(n, 0)] {
			poller.Lock()
			s := poller.watched[int(event.Fd)]
			poller.Unlock()
			if s != nil {
				_ = s.use(func(fd int) error { return s.deliver(fd, event.Events) })
			}
		}
	}
}

func unwatch(fd int) {
	poller.Lock()
	defer poller.Unlock()
	if poller.watched[fd] != nil {
		delete(poller.watched, fd)
		_ = unix.EpollCtl(poller.epoll, unix.EPOLL_CTL_DEL, fd, nil)
	}
}

// parking is the goroutines that wait on one socket.
type parking struct {
	mu      sync.Mutex
	waiters []waiter
	watched bool
}

type waiter struct {
	events uint32
	wake   chan struct{}
}

// park waits for one of the events, or a failure. It may return early.
func (s *Socket) park(events uint32) error {
	wake := make(chan struct{})
	err := s.use(func(fd int) error {
		s.parked.mu.Lock()
		defer s.parked.mu.Unlock()
		if s.down.Load() { // wakeAll may have come and gone
			return net.ErrClosed
		}
		s.parked.waiters = append(s.parked.waiters, waiter{events, wake})
		return s.arm(fd)
	})
	if err == nil {
		<-wake
	}
	return err
}

// arm asks for one event that any waiter wants. The caller holds parked.mu.
func (s *Socket) arm(fd int) error {
	event := unix.EpollEvent{Events: unix.EPOLLONESHOT, Fd: int32(fd)}
	for _, w := range s.parked.waiters {
		event.Events |= w.events
	}
	if s.parked.watched {
		return unix.EpollCtl(poller.epoll, unix.EPOLL_CTL_MOD, fd, &event)
	}
	poller.Lock()
	defer poller.Unlock()
	poller.watched[fd] = s
	err := unix.EpollCtl(poller.epoll, unix.EPOLL_CTL_ADD, fd, &event)
	s.parked.watched = err == nil
	return err
}

func (s *Socket) deliver(fd int, events uint32) error {
	s.parked.mu.Lock()
	defer s.parked.mu.Unlock()
	s.parked.wake(events)
	if len(s.parked.waiters) == 0 {
		return nil
	}
	return s.arm(fd)
}

func (p *parking) wakeAll() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wake(unix.EPOLLHUP)
}

func (p *parking) wake(events uint32) {
	p.waiters = slices.DeleteFunc(p.waiters, func(w waiter) bool {
		due := events&(w.events|unix.EPOLLERR|unix.EPOLLHUP) != 0
		if due {
			close(w.wake)
		}
		return due
	})
}
