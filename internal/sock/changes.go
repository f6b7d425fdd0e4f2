package sock

import "golang.org/x/sys/unix"

// WatchInterfaces returns a socket for [Socket.AwaitChange], on which the kernel
// announces each change to this host's interfaces and addresses.
func WatchInterfaces() (*Socket, error) {
	s, err := open(func() (int, error) {
		return unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	})
	if err != nil {
		return nil, err
	}
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR
	return s.prepare(func(fd int) error {
		return unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups})
	})
}

// AwaitChange returns once something has changed since the last call. It discards
// the announcements, so a burst of them counts as one.
func (s *Socket) AwaitChange() error {
	changed := false
	return s.retry(unix.EPOLLIN, func(fd int) error {
		var ignored [1]byte
		for {
			switch _, err := unix.Read(fd, ignored[:]); {
			case err == nil, err == unix.ENOBUFS: // the latter if some were lost
				changed = true
			case err == unix.EAGAIN && changed:
				return nil
			default:
				return err
			}
		}
	})
}
