package sock

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
)

// Credentials returns who is at the other end of a unix socket, as the kernel
// tells it. The pid is zero if that process is not visible from this pid namespace.
func (s *Socket) Credentials() (pid, uid int, err error) {
	err = s.use(func(fd int) error {
		credentials, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil {
			pid, uid = int(credentials.Pid), int(credentials.Uid)
		}
		return err
	})
	return pid, uid, err
}

// HungUp reports whether the other end has gone by now.
func (s *Socket) HungUp() bool { return s.Down() || s.ready(unix.POLLRDHUP, 0) }

// SendFD passes a descriptor over a unix socket, attached to one zero byte.
func (s *Socket) SendFD(passed int) error {
	return s.retry(unix.EPOLLOUT, func(fd int) error {
		return unix.Sendmsg(fd, []byte{0}, unix.UnixRights(passed), nil, unix.MSG_NOSIGNAL)
	})
}

// ReceiveFD takes a descriptor from SendFD, to be closed with [fd.Close].
func (s *Socket) ReceiveFD() (passed int, err error) {
	err = s.retry(unix.EPOLLIN, func(from int) (err error) {
		passed, err = fd.Open(func() (int, error) { return receiveFD(from) })
		return err
	})
	return passed, err
}

func receiveFD(from int) (int, error) {
	control := make([]byte, unix.CmsgLen(4)) // room for exactly one
	n, size, flags, _, err := unix.Recvmsg(from, make([]byte, 1), control, unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return -1, err
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:size]); len(messages) == 1 {
		if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) == 1 {
			return fds[0], nil
		}
	}
	switch {
	case n == 0:
		return -1, io.ErrUnexpectedEOF
	case flags&unix.MSG_CTRUNC != 0:
		return -1, unix.EMFILE
	}
	return -1, errors.New("the peer sent no descriptor")
}
