// Package link connects holders to owners: one listener, the dial that finds
// the right process, epochs, and control requests. It knows no transport: they
// register handlers with a Listener and get their streams from a Peer.
package link

import (
	"io"
	"time"

	"monarch_rdma/internal/sock"
)

// Stream is a connection whose handshake has succeeded.
type Stream struct {
	*sock.Socket
	// Epoch is the holder's epoch at the handshake.
	Epoch uint64
	// Unix is set for a unix socket, which has credentials and passes descriptors.
	Unix bool

	// FenceHolder, on the owner's end, ends every stream on which this holder can write.
	FenceHolder func()

	secure *secure // nil for plaintext
}

// The methods that move bytes are the Socket's, through TLS where that is in use.

func (s *Stream) Read(p []byte) (int, error) {
	if s.secure != nil {
		return s.secure.Read(p)
	}
	return s.Socket.Read(p)
}

func (s *Stream) Write(p []byte) (int, error) {
	if s.secure != nil {
		return s.secure.conn.Write(p)
	}
	return s.Socket.Write(p)
}

// Send is [sock.Socket.Send].
func (s *Stream) Send(v *sock.Vector) error {
	if s.secure != nil {
		return s.secure.send(v)
	}
	return s.Socket.Send(v)
}

// Receive is [sock.Socket.Receive].
func (s *Stream) Receive(v *sock.Vector) error {
	if s.secure != nil {
		return s.secure.receive(v)
	}
	return s.Socket.Receive(v)
}

// TrySend is [sock.Socket.TrySend]. TLS cannot stop halfway, and so sends nothing.
func (s *Stream) TrySend(v *sock.Vector) {
	if s.secure == nil {
		s.Socket.TrySend(v)
	}
}

// Expect is [sock.Socket.Expect]. Under TLS nothing is known to be ready.
func (s *Stream) Expect(limit time.Duration) int {
	if s.secure != nil {
		return 0
	}
	return s.Socket.Expect(limit)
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
