package shm

import (
	"context"
	"encoding/binary"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// NewDialers returns the holder's side of the two routes: mapping an owner's
// segments, and copying from any of its memory. They share one pool of threads.
func NewDialers() (mapping, copying transport.Dialer) {
	copiers := newPool()
	return newDialer(wire.MappedService, copiers, func() newConn { return new(mappedConn) }),
		newDialer(wire.MemoryService, copiers, func() newConn { return new(conn) })
}

// newConn is a connection before its handshake.
type newConn interface {
	transport.Conn
	open(owner *wire.Owner, stream *link.Stream, copiers *pool)
	handshake() error
	watch() // returns once the stream has ended and the connection is freed
}

func (s *session) open(owner *wire.Owner, stream *link.Stream, copiers *pool) {
	s.owner, s.stream, s.copiers = owner, stream, copiers
}

func newDialer(service wire.Service, copiers *pool, create func() newConn) transport.Dialer {
	return func(ctx context.Context, peer *link.Peer) (transport.Conn, error) {
		var c newConn
		_, err := peer.DialLocal(ctx, service, func(stream *link.Stream) error {
			c = create()
			c.open(peer.Owner, stream, copiers)
			err := c.handshake()
			if err != nil {
				c.Close()
			}
			return err
		})
		if err != nil {
			if c != nil {
				c.Close()
			}
			return nil, err
		}
		panics.Go(c.watch)
		return c, nil
	}
}

func unavailable(format string, args ...any) error {
	return fault.Errorf(fault.Unavailable, format, args...)
}

func (c *conn) handshake() (err error) {
	if c.pid, _, err = c.stream.Credentials(); err != nil {
		return err
	}
	if c.pid == 0 {
		return unavailable("the owner is in another pid namespace")
	}
	if c.pid == os.Getpid() && c.pid != int(c.owner.PID) {
		return unavailable("the kernel gives this process's pid as the owner's (SO_PEERCRED), as older gVisor does")
	}
	var address [8]byte
	if _, err := io.ReadFull(c.stream, address[:]); err != nil {
		return err
	}
	c.canary = uintptr(binary.LittleEndian.Uint64(address[:]))
	if err := c.probe(); err != nil {
		return err
	}
	c.file = openMemFile(c.pid, c.canary, c.secret)
	if _, err := c.stream.Write(c.secret[:]); err != nil {
		return err
	}
	return c.receiveLeases()
}

// probe tries both system calls on the canary, and learns its secret.
func (c *conn) probe() error {
	call := new(call)
	for _, kind := range []wire.Kind{wire.Read, wire.Write} {
		call.begin(kind, c.canary)
		if _, errno := call.run(c.pid); errno != 0 {
			return refusal(kind, errno)
		}
	}
	c.secret = call.token
	return nil
}

// refusal explains an error that is not about any one range.
func refusal(kind wire.Kind, errno unix.Errno) error {
	if errno == unix.ESRCH || errno == unix.EFAULT {
		return errno
	}
	suspects := "a seccomp filter, another uid, or an owner that is not dumpable"
	if scope, err := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope"); err == nil && !strings.HasPrefix(string(scope), "0") {
		suspects = "Yama (kernel.yama.ptrace_scope is " + strings.TrimSpace(string(scope)) + "), " + suspects
	}
	return unavailable("the kernel refused process_vm_%sv: %w (causes include %s)", kind, errno, suspects)
}
