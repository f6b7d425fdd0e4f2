package sock

import "golang.org/x/sys/unix"

// Pending reports whether a connection is waiting for Accept. With no descriptor
// to spare, Accept fails whether or not one is.
func (s *Socket) Pending() bool { return s.ready(unix.POLLIN, 0) }
