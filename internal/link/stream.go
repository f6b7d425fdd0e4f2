// Package link connects holders to owners: one listener, the dial that finds
// the right process, epochs, and control requests. It knows no transport: they
// register handlers with a Listener and get their streams from a Peer.
package link

import (
	"io"

	"monarch_rdma/internal/sock"
)

// Stream is a connection whose handshake has succeeded.
type Stream struct {
	*sock.Socket
	// Epoch is the holder's epoch at the handshake.
	Epoch uint64
	// Unix is set for a unix socket, which has credentials and passes descriptors.
	Unix bool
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
