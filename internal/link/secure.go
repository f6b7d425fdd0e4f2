package link

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"monarch_rdma/internal/sock"
)

// tlsHandshake is the first byte of a TLS connection.
const tlsHandshake = 0x16

const (
	recordSize = 16 << 10 // the most that TLS allows
	// chunkSize is how much goes in one system call, and is still in the core's cache for it.
	chunkSize = 128 << 10
)

// secure is TLS over a socket.
type secure struct {
	conn     *tls.Conn
	wire     *records
	buffered bool
}

// records is the socket as crypto/tls sees it. It collects the records of one
// write, so that they cost one system call.
type records struct {
	net.Conn // nil: the methods that crypto/tls calls are below
	socket   *sock.Socket
	in       io.Reader

	mu         sync.Mutex
	collecting bool
	out        []byte
}

func (r *records) Read(p []byte) (int, error) { return r.in.Read(p) }

func (r *records) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.collecting {
		return r.socket.Write(p)
	}
	r.out = append(r.out, p...)
	return len(p), nil
}

func (r *records) Close() error                     { r.socket.Shutdown(); return nil }
func (r *records) SetWriteDeadline(time.Time) error { return nil }

func (r *records) collect() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.collecting = true
}

func (r *records) flush() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, err := r.socket.Write(r.out)
	r.collecting, r.out = false, r.out[:0]
	return err
}

// eager reads on the caller's thread if input comes soon.
type eager struct{ *sock.Socket }

func (e eager) Read(p []byte) (int, error) {
	e.Expect(time.Millisecond)
	return e.Socket.Read(p)
}

// encrypt does the TLS handshake. start is what has been read of it already.
func (s *Stream) encrypt(side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config, start []byte) error {
	wire := &records{socket: s.Socket, in: io.MultiReader(bytes.NewReader(start), s.Socket)}
	c := &secure{conn: side(wire, config), wire: wire}
	s.over = c
	return c.conn.Handshake()
}

func (s *Stream) encrypted() bool {
	_, ok := s.over.(*secure)
	return ok
}

// notOurTLS reports whether a handshake was answered by someone else.
func notOurTLS(err error) bool {
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	remote, alerted := errors.AsType[*net.OpError](err)
	return notTLS || alerted && remote.Op == "remote error" || errors.Is(err, errOtherProcess)
}

func (c *secure) Read(p []byte) (int, error)  { return c.conn.Read(p) }
func (c *secure) Write(p []byte) (int, error) { return c.conn.Write(p) }

// TrySend sends nothing, because TLS cannot stop halfway.
func (c *secure) TrySend(*sock.Vector) {}

// Expect knows of nothing that is ready.
func (c *secure) Expect(time.Duration) int { return 0 }

func (c *secure) Close() {}

// Send hands crypto/tls one record at a time. That copies the record before it changes any
// state, so memory that faults leaves the stream intact.
func (c *secure) Send(v *sock.Vector) error {
	for !v.Done() {
		c.wire.collect()
		err := v.Pass(chunkSize, false, func(p []byte) (int, error) { return c.conn.Write(p[:min(len(p), recordSize)]) })
		if err := cmp.Or(c.wire.flush(), err); err != nil {
			return err
		}
	}
	return nil
}

func (c *secure) Receive(v *sock.Vector) (err error) {
	if !c.buffered { // only a stream that carries payload is worth that
		c.wire.in, c.buffered = bufio.NewReaderSize(eager{c.wire.socket}, chunkSize), true
	}
	for !v.Done() && err == nil {
		err = v.Pass(chunkSize, true, c.conn.Read)
	}
	return err
}
