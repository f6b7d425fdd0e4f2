package sock

import (
	"net/netip"

	"golang.org/x/sys/unix"
)

// Remote returns the other end of a TCP socket.
func (s *Socket) Remote() (address netip.AddrPort, err error) {
	err = s.use(func(fd int) error {
		sa, err := unix.Getpeername(fd)
		address = addrPort(sa)
		return err
	})
	return address, err
}
