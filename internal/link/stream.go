// Package link connects holders to owners: one listener, the dial that finds
// the right process, epochs, and control requests. It knows no transport: they
// register handlers with a Listener and get their streams from a Peer.
package link

import (
	"io"
	"strconv"
	"time"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/wire"
)

// Stream is a connection whose handshake has succeeded.
type Stream struct {
	*sock.Socket
	// Epoch is the holder's epoch at the handshake.
	Epoch uint64
	// Unix is set for a unix socket, which has credentials and passes descriptors.
	Unix bool

	// Holder, on the owner's end, is who has dialled.
	Holder wire.HolderID
	// FenceHolder, on the owner's end, ends every stream on which this holder can write.
	FenceHolder func()
	// BanHolder is FenceHolder for good: no such stream is accepted from this holder again.
	BanHolder func()

	over carrier // the Socket itself, or TLS or a ring on it
	usage
}

// carrier moves bytes as a [sock.Socket] does.
type carrier interface {
	io.ReadWriter
	Send(*sock.Vector) error
	Receive(*sock.Vector) error
	TrySend(*sock.Vector)
	Expect(time.Duration) int
	Close()
}

func newStream(s *sock.Socket, unix bool) *Stream {
	fd.Reserve() // so that any process which has connected can still send a drop
	return &Stream{Socket: s, Unix: unix, over: s}
}

func (s *Stream) Read(p []byte) (int, error)  { return s.over.Read(p) }
func (s *Stream) Write(p []byte) (int, error) { return s.over.Write(p) }

// Caller names, on the owner's end, the process that has dialled: by its pid on this host, and otherwise by its address.
func (s *Stream) Caller() string {
	if s.Unix {
		if pid, _, err := s.Credentials(); err == nil {
			return ProcessName(pid)
		}
	} else if address, err := s.Remote(); err == nil {
		return address.String()
	}
	return "a process that has hung up"
}

// ProcessName is for a pid from a unix socket's credentials.
func ProcessName(pid int) string {
	if pid == 0 {
		return "a process in another pid namespace"
	}
	return "pid " + strconv.Itoa(pid)
}

// Plain reports whether the bytes go straight through the socket.
func (s *Stream) Plain() bool { return s.over == carrier(s.Socket) }

// Send is [sock.Socket.Send].
func (s *Stream) Send(v *sock.Vector) error { return s.over.Send(v) }

// Receive is [sock.Socket.Receive].
func (s *Stream) Receive(v *sock.Vector) error { return s.over.Receive(v) }

// TrySend is [sock.Socket.TrySend].
func (s *Stream) TrySend(v *sock.Vector) { s.over.TrySend(v) }

// Expect is [sock.Socket.Expect].
func (s *Stream) Expect(limit time.Duration) int { return s.over.Expect(limit) }

// Close is [sock.Socket.Close].
func (s *Stream) Close() {
	s.Socket.Close()
	s.over.Close()
}

// Abort is [sock.Socket.Abort].
func (s *Stream) Abort() {
	s.Socket.Abort()
	s.over.Close()
}

// Pad sends n zero bytes, in place of some that could not be read.
func (s *Stream) Pad(n int) error {
	zeros := make([]byte, min(n, 64<<10))
	for ; n > 0; n -= len(zeros) {
		if _, err := s.Write(zeros[:min(n, len(zeros))]); err != nil {
			return err
		}
	}
	return nil
}

// Discard receives n bytes that have nowhere to go.
func (s *Stream) Discard(n int) error {
	_, err := io.CopyN(io.Discard, s, int64(n))
	return err
}
