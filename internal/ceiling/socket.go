package ceiling

import (
	"encoding/binary"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/panics"
)

// plain is a blocking TCP socket on loopback, with TCP_NODELAY and otherwise
// the system's defaults.
type plain int

func newPlain() (plain, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	}
	return plain(fd), err
}

func loopback(port int) unix.Sockaddr {
	return &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: port}
}

func (s plain) send(p []byte) error {
	return all(p, func(p []byte) (int, error) { return unix.SendmsgN(int(s), p, nil, nil, unix.MSG_NOSIGNAL) })
}

func (s plain) receive(p []byte) error {
	return all(p, func(p []byte) (int, error) {
		n, _, err := unix.Recvfrom(int(s), p, unix.MSG_WAITALL)
		return n, err
	})
}

func all(p []byte, move func([]byte) (int, error)) error {
	for len(p) > 0 {
		switch n, err := move(p); {
		case err == unix.EINTR:
		case err != nil:
			return err
		case n == 0:
			return io.EOF
		default:
			p = p[n:]
		}
	}
	return nil
}

// A request is three 32-bit numbers: whether it writes, from where, and to where.
const requestSize = 12

// Serve lets that many connections read and write memory, and returns its port.
func Serve(memory []byte, connections int) (port int, err error) {
	door, err := newPlain()
	if err != nil {
		return 0, err
	}
	if err = unix.Bind(int(door), loopback(0)); err == nil {
		err = unix.Listen(int(door), connections)
	}
	if err != nil {
		return 0, err
	}
	bound, err := unix.Getsockname(int(door))
	if err != nil {
		return 0, err
	}
	panics.Go(func() {
		defer func() { _ = unix.Close(int(door)) }()
		for range connections {
			if fd, _, err := unix.Accept4(int(door), unix.SOCK_CLOEXEC); err == nil {
				panics.Go(func() { plain(fd).answer(memory) })
			}
		}
	})
	return bound.(*unix.SockaddrInet4).Port, nil
}

func (s plain) answer(memory []byte) {
	defer func() { _ = unix.Close(int(s)) }()
	request := make([]byte, requestSize)
	for s.receive(request) == nil {
		reply := memory[binary.LittleEndian.Uint32(request[4:]):binary.LittleEndian.Uint32(request[8:])]
		if request[0] != 0 {
			if s.receive(reply) != nil {
				return
			}
			reply = request[:1]
		}
		if s.send(reply) != nil {
			return
		}
	}
}

// Sockets is connections to a [Serve], one a lane.
type Sockets []plain

// Dial connects to a [Serve] on this host.
func Dial(port, lanes int) (sockets Sockets, err error) {
	for range lanes {
		s, err := newPlain()
		if err == nil {
			err = unix.Connect(int(s), loopback(port))
		}
		if err != nil {
			return nil, err
		}
		sockets = append(sockets, s)
	}
	return sockets, nil
}

func (s plain) exchange(write bool, local []byte, from, to int) error {
	var request [requestSize]byte
	binary.LittleEndian.PutUint32(request[4:], uint32(from))
	binary.LittleEndian.PutUint32(request[8:], uint32(to))
	reply := local[from:to]
	if write {
		request[0] = 1
	}
	err := s.send(request[:])
	if err == nil && write {
		err, reply = s.send(reply), request[:1]
	}
	if err != nil {
		return err
	}
	return s.receive(reply)
}

// Stream times moving local over all the sockets at once.
func (sockets Sockets) Stream(write bool, local []byte) (time.Duration, error) {
	return inLanes(len(sockets), len(local), func(lane, from, to int) error { return sockets[lane].exchange(write, local, from, to) })
}

// RoundTrip returns the median time of asking for a few bytes and getting them.
func (sockets Sockets) RoundTrip(local []byte, count int) (time.Duration, error) {
	return median(count, func() error { return sockets[0].exchange(false, local, 0, len(local)) })
}
