package sock

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// ErrRejected means that an ICMP error, as from a firewall or a router, ended a
// dial. It says nothing about who is listening, so it never wraps an errno.
var ErrRejected = errors.New("a firewall or the network turned the connection away")

// Dial connects to the address. ECONNREFUSED means that nothing listens there:
// over TCP, that a reset came back.
//
// When a dialled TCP socket is closed, by Close or by the death of this process,
// the kernel discards what it still has to send instead of delivering it later.
func Dial(ctx context.Context, to Address) (*Socket, error) {
	family, sa := to.sockaddr()
	s, err := create(family)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, s.Shutdown)
	err = s.use(func(fd int) error {
		if to.IP.Addr().IsLoopback() {
			unpace(fd)
		}
		if family != unix.AF_UNIX {
			if err := discardOnClose(fd); err != nil {
				return err
			}
		}
		return unix.Connect(fd, sa)
	})
	switch err {
	case unix.EINPROGRESS:
		err = s.retry(unix.EPOLLOUT, connectResult)
	case unix.EAGAIN: // a unix socket's backlog is full, and no event announces the end of that
		err = unix.EBUSY
	}
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s.prepare(tune)
}

func discardOnClose(fd int) error {
	return unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
}

// connectResult returns how a TCP handshake ended, or EAGAIN if it has not.
func connectResult(fd int) error {
	code, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
	if err != nil {
		return err
	}
	if code == 0 {
		if _, err := unix.Getpeername(fd); err != unix.ENOTCONN {
			return err
		}
		return unix.EAGAIN
	}
	// A reset and an ICMP "port unreachable" give the same errno, but only the reset
	// is a TCP segment. Linux has counted those since 4.2, whereas IP_RECVERR
	// reports on a handshake only since 5.8.
	errno := unix.Errno(code)
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	switch {
	case err != nil:
		return err
	case info.Segs_out == 0 || info.Segs_in > 0 || errno == unix.ETIMEDOUT:
		return errno
	case errno == unix.ECONNREFUSED:
		return fmt.Errorf("%w (port unreachable)", ErrRejected)
	}
	return fmt.Errorf("%w (%s)", ErrRejected, errno.Error())
}
