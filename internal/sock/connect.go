package sock

import (
	"net"
	"net/netip"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Address is a TCP endpoint or, if Name is set, an abstract unix socket.
type Address struct {
	IP   netip.AddrPort
	Name string
}

func (a Address) sockaddr() (family int, sa unix.Sockaddr) {
	ip, port := a.IP.Addr().Unmap(), int(a.IP.Port())
	switch {
	case a.Name != "":
		return unix.AF_UNIX, &unix.SockaddrUnix{Name: "@" + a.Name}
	case ip.Is4():
		return unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4(), Port: port}
	}
	zone, err := strconv.Atoi(ip.Zone())
	if err != nil {
		if device, err := net.InterfaceByName(ip.Zone()); err == nil {
			zone = device.Index
		}
	}
	return unix.AF_INET6, &unix.SockaddrInet6{Addr: ip.As16(), Port: port, ZoneId: uint32(zone)}
}

func create(family int) (*Socket, error) {
	return open(func() (int, error) {
		return unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	})
}

// prepare runs f on a new socket, and closes the socket if that fails.
func (s *Socket) prepare(f func(fd int) error) (*Socket, error) {
	if err := s.use(f); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Listen returns a socket listening at the address, and its port. The IPv6
// wildcard takes IPv4 too.
func Listen(at Address) (s *Socket, port uint16, err error) {
	family, sa := at.sockaddr()
	if s, err = create(family); err != nil {
		return nil, 0, err
	}
	s, err = s.prepare(func(fd int) error {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0)
		if at.IP.Addr().IsLoopback() {
			unpace(fd)
		}
		if err := unix.Bind(fd, sa); err != nil {
			return err
		}
		bound, _ := unix.Getsockname(fd)
		port = addrPort(bound).Port()
		return unix.Listen(fd, 1<<16)
	})
	return s, port, err
}

// Accept waits for a connection.
func (s *Socket) Accept() (accepted *Socket, err error) {
	err = s.retry(unix.EPOLLIN, func(listener int) (err error) {
		accepted, err = open(func() (int, error) {
			fd, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
			return fd, err
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	return accepted.prepare(tune)
}

// silence is how long a peer's kernel may acknowledge nothing before the
// connection is given up and made anew. That finds a path that a firewall has
// forgotten, and spares a restored link the wait for TCP's backed-off timer.
const silence = 5 * time.Second

// tune readies a connected socket for transfers.
func tune(fd int) error {
	timeout := unix.NsecToTimeval(parkAfter.Nanoseconds())
	for _, option := range []int{unix.SO_RCVTIMEO, unix.SO_SNDTIMEO} {
		if err := unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, option, &timeout); err != nil {
			return err
		}
	}
	local, _ := unix.Getsockname(fd)
	if near := addrPort(local); near.IsValid() {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1)
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, int(silence/time.Second))
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, 1)
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(silence/time.Millisecond))
		if near.Addr().IsLoopback() {
			unpace(fd)
			narrow(fd)
		}
	}
	return unix.SetNonblock(fd, false)
}

// unpace replaces a congestion control that paces, such as BBR, which on
// loopback only adds timers. Reno is the one that any user may choose.
func unpace(fd int) { _ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") }

// narrow keeps so few bytes on their way that the kernel's copy of them is still in the
// cache when it is received. A path that has been given a delay needs its wide window.
func narrow(fd int) {
	const window, unsent, quick = 192 << 10, 64 << 10, 200 * time.Microsecond
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err == nil && time.Duration(info.Min_rtt)*time.Microsecond < quick {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, window)
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, unsent)
	}
}

func addrPort(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr).Unmap(), uint16(sa.Port))
	}
	return netip.AddrPort{}
}
