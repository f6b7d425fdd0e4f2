package rdma_test

import (
	"bytes"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

func handleOf(t testing.TB, b rdma.Buffer) (h wire.Handle) {
	encoded, err := b.MarshalBinary()
	require.NoError(t, err)
	require.NoError(t, h.Parse(encoded))
	return h
}

// elsewhere returns a handle whose owner seems to be on another host, at these loopback addresses.
func elsewhere(t testing.TB, b rdma.Buffer, change func(*wire.Owner), addresses ...string) rdma.Buffer {
	h := handleOf(t, b)
	owner := *h.Owner
	owner.Site.Host++
	owner.Addresses, h.Owner = addresses, &owner
	if change != nil {
		change(&owner)
	}
	moved, err := rdma.ParseBuffer(h.Append(nil))
	require.NoError(t, err)
	return moved
}

// serve runs a server on loopback until the test ends, and returns its address.
func serve(t testing.TB, handle func(net.Conn)) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var open sync.Map
	t.Cleanup(func() {
		_ = l.Close()
		for conn := range open.Range {
			_ = conn.(net.Conn).Close()
		}
	})
	go func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			open.Store(conn, true)
			go func() {
				defer open.Delete(conn)
				defer func() { _ = conn.Close() }()
				handle(conn)
			}()
		}
	}()
	return l.Addr().String()
}

// proxy relays to an owner, records what passes, and injects one fault at a time.
type proxy struct {
	address, target string

	mu       sync.Mutex
	captured bytes.Buffer
	armed    *cut
}

// cut ends a connection after some more bytes have gone one way.
type cut struct {
	toOwner bool
	after   int
	// linger, if not nil, keeps the owner's half open, and delivers the bytes that
	// were in the network once it is closed.
	linger chan struct{}
	done   chan struct{}
}

// newProxy returns a handle that leads through a proxy. A manager that has met the owner
// already goes on using the address that it knows, and passes the proxy by.
func newProxy(t testing.TB, b rdma.Buffer) (*proxy, rdma.Buffer) {
	p := &proxy{target: handleOf(t, b).Owner.Local}
	p.address = serve(t, func(holder net.Conn) {
		owner, err := net.Dial("tcp", p.target)
		if err != nil {
			return
		}
		go func() {
			p.relay(holder, owner, false)
			_ = holder.Close()
		}()
		p.relay(owner, holder, true)
		_ = owner.Close()
	})
	return p, elsewhere(t, b, nil, p.address)
}

func (p *proxy) arm(c cut) <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	c.done = make(chan struct{})
	p.armed = &c
	return c.done
}

// hasCut reports whether the cut that was last armed has been made.
func (p *proxy) hasCut() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.armed == nil
}

func (p *proxy) capture() []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	return bytes.Clone(p.captured.Bytes())
}

func (p *proxy) relay(to io.Writer, from net.Conn, toOwner bool) {
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		pass, c := p.inspect(buffer[:n], toOwner)
		if _, err := to.Write(buffer[:pass]); err != nil || c != nil {
			if c != nil {
				_ = from.Close()
				if c.linger != nil {
					<-c.linger
					_, _ = to.Write(buffer[pass:n])
				}
				close(c.done)
			}
			return
		}
	}
}

func (p *proxy) inspect(data []byte, toOwner bool) (pass int, fired *cut) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.captured.Write(data)
	c := p.armed
	if c == nil || c.toOwner != toOwner {
		return len(data), nil
	}
	if c.after >= len(data) {
		c.after -= len(data)
		return len(data), nil
	}
	p.armed = nil
	return c.after, c
}
