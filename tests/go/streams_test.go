package rdma_test

import (
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// frameCounter is a proxy that takes note of a holder's read requests over plain TCP.
type frameCounter struct {
	mu      sync.Mutex
	streams map[net.Conn]bool // those that have carried a frame
	largest uint64            // payload of one frame
}

func newFrameCounter(t testing.TB, b rdma.Buffer) (*frameCounter, rdma.Buffer) {
	c, target := &frameCounter{streams: map[net.Conn]bool{}}, handleOf(t, b).Owner.Local
	return c, elsewhere(t, b, nil, serve(t, func(holder net.Conn) {
		owner, err := net.Dial("tcp", target)
		if err != nil {
			return
		}
		defer func() { _ = owner.Close() }()
		go func() {
			_, _ = io.Copy(holder, owner)
			_ = holder.Close()
		}()
		if hello, err := wire.ReadHello(io.TeeReader(holder, owner)); err == nil && hello.Service == wire.TCPService {
			for c.forwardFrame(owner, holder) == nil {
			}
		} else {
			_, _ = io.Copy(owner, holder)
		}
	}))
}

// forwardFrame counts a request before the owner can answer it.
func (c *frameCounter) forwardFrame(owner, holder net.Conn) error {
	head := make([]byte, wire.HeaderSize)
	if _, err := io.ReadFull(holder, head); err != nil {
		return err
	}
	header, err := wire.ParseHeader(head)
	if err != nil {
		return err
	}
	ranges := make([]byte, header.Count*wire.RangeSize)
	if _, err := io.ReadFull(holder, ranges); err != nil {
		return err
	}
	var size uint64
	for at := 0; at < len(ranges); at += wire.RangeSize {
		size += wire.ParseRange(ranges[at:]).Size
	}
	c.mu.Lock()
	c.streams[holder], c.largest = true, max(c.largest, size)
	c.mu.Unlock()
	_, err = owner.Write(append(head, ranges...))
	return err
}

// take returns what has been seen since the last call.
func (c *frameCounter) take() (streams int, largest uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	streams, largest = len(c.streams), c.largest
	c.streams, c.largest = map[net.Conn]bool{}, 0
	return streams, largest
}

func TestChunkSizeAndStreamsApplyFromTheNextTransfer(t *testing.T) {
	onRoutesAmong(t, []string{"tcp"}, func(r *rig) {
		const size = 24 * mib
		want := pattern(size, 1)
		counter, b := newFrameCounter(r, startProcess(r, r.route).exposeAll(Exposure{Size: size, Seed: 1})[0])
		read := func() (int, uint64) {
			r.requireReads(b, want)
			return counter.take()
		}

		// New streams join as they connect, and chunks are short for a while after a small
		// transfer. So a higher setting may take a few transfers to show.
		r.set("rdma_tcp_fallback_parallelism", "5")
		r.set("rdma_max_chunk_size_mb", "2")
		streams, largest := read()
		for tries := 0; tries < 100 && (streams < 5 || largest < 2*mib); tries++ {
			streams, largest = read()
		}
		require.Equal(r, 5, streams)
		require.EqualValues(r, 2*mib, largest)

		r.set("rdma_tcp_fallback_parallelism", "1")
		r.set("rdma_max_chunk_size_mb", "1")
		streams, largest = read()
		assert.Equal(r, 1, streams)
		assert.EqualValues(r, mib, largest)
	})
}
