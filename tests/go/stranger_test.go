package rdma_test

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

func dial(t testing.TB, network, address string) net.Conn {
	conn, err := net.Dial(network, address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	return conn
}

// say sends bytes, and returns all that comes back before the other side hangs up.
func say(t testing.TB, conn net.Conn, parts ...[]byte) []byte {
	_, _ = conn.Write(slices.Concat(parts...))
	reply, err := io.ReadAll(conn)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	return reply
}

func hello(h wire.Handle, service wire.Service) []byte {
	return (&wire.Hello{Oldest: 1, Newest: 1, Service: service, Target: h.Owner.Instance.Alias()}).Append(nil)
}

const welcomeSize = 24

func TestStrangersAreShownOutWhileTransfersGoOn(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		b := r.owner.expose(100, 1)
		h := handleOf(r, b)
		var silent []net.Conn
		for range 1000 {
			silent = append(silent, dial(r, "tcp", h.Owner.Local))
		}
		fresh := &rig{r.T, newManager(r, settingsFor(r.route)), r.ctx, r.route, r.owner}
		fresh.requireReads(b, pattern(100, 1))
		assert.Empty(r, say(r, silent[0]))
		require.Eventually(r, func() bool {
			open, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", r.owner.cmd.Process.Pid))
			return len(open) < 320
		}, patience, 10*time.Millisecond)

		huge := h.Range
		huge.Size = 1 << 60
		read := wire.Header{Kind: wire.Read, Count: 1}
		for name, message := range map[string][]byte{
			"HTTP":               []byte("GET / HTTP/1.1\r\nHost: x\r\n\r\n"),
			"someone else":       (&wire.Hello{Oldest: 1, Newest: 1, Service: wire.TCPService}).Append(nil),
			"a newer version":    (&wire.Hello{Oldest: 9, Newest: 9, Service: wire.TCPService, Target: h.Owner.Instance.Alias()}).Append(nil),
			"2^60 bytes":         huge.Append(read.Append(hello(h, wire.TCPService))),
			"a million ranges":   wire.Header{Kind: wire.Write, Count: 1_000_000}.Append(hello(h, wire.TCPService)),
			"out of turn":        wire.Header{Kind: wire.Read, Count: 1, Sequence: 5}.Append(hello(h, wire.TCPService)),
			"a huge request":     append(hello(h, wire.ControlService), bytes.Repeat([]byte{0xff}, 16)...),
			"memory over TCP":    hello(h, wire.MemoryService),
			"an unknown service": hello(h, 99),
		} {
			assert.LessOrEqual(r, len(say(r, dial(r, "tcp", h.Owner.Local), message)), welcomeSize, name)
		}
		assert.Empty(r, say(r, silent[999]))
		r.requireReads(b, pattern(100, 1))
	})
}

func TestOwnerChecksEveryRangeOfAFrame(t *testing.T) {
	owner := startProcess(t, "tcp")
	b := owner.exposeAll(Exposure{Size: 100, Seed: 1})[0]
	h := handleOf(t, b)
	wrongKey, wrapping := h.Range, h.Range
	wrongKey.Key[15]++
	wrapping.Offset = math.MaxUint64 - 10
	conn := dial(t, "tcp", h.Owner.Local)
	frame := wrapping.Append(wrongKey.Append(wire.Header{Kind: wire.Write, Count: 2}.Append(hello(h, wire.TCPService))))
	reply := say(t, conn, frame, make([]byte, 200), make([]byte, wire.HeaderSize))
	assert.Equal(t, []byte{byte(wire.Unknown), byte(wire.OutOfBounds)}, reply[welcomeSize+wire.HeaderSize:])
	assert.True(t, owner.holds(b, pattern(100, 1)))
}

func TestDirectoryIsNotGivenToAProcessThatCannotReadTheOwner(t *testing.T) {
	h := handleOf(t, startProcess(t, "memory").expose(8, 1))
	conn := dial(t, "unix", fmt.Sprintf("@monarch_rdma/%x", h.Owner.Instance.Alias()))
	assert.Len(t, say(t, conn, hello(h, wire.MemoryService), make([]byte, 16)), welcomeSize+8, "only the canary's address")
}

// FuzzOwner sends anything at all after a good hello, to a real owner.
func FuzzOwner(f *testing.F) {
	g := newGuarded(pattern(100, 1))
	b, err := newManager(f, settingsFor("tcp")).Expose(g.inner(), rdma.ReadOnly())
	require.NoError(f, err)
	h := handleOf(f, b)
	anyKey := h.Range
	copy(anyKey.Key[:], "the buffer's key")
	f.Add(byte(wire.TCPService), anyKey.Append(wire.Header{Kind: wire.Read, Count: 1}.Append(nil)))
	f.Add(byte(wire.TCPService), append(anyKey.Append(wire.Header{Kind: wire.Write, Count: 1}.Append(nil)), make([]byte, 100)...))
	signal := (&wire.Notice{Method: wire.SignalMethod, Serial: wire.Serial{Number: 1}, Target: anyKey, Data: make([]byte, 8)}).Message()
	f.Add(byte(wire.TCPService), append(signal.Append(anyKey.Append(wire.Header{Kind: wire.Write, Notice: true, Count: 1}.Append(nil))), make([]byte, 100)...))
	f.Add(byte(wire.ControlService), (&wire.Message{Code: byte(wire.DropMethod), Body: anyKey.Append(nil)}).Append(nil))
	for service, request := range map[wire.Service]wire.Message{
		wire.CounterService: {Code: byte(wire.AtomicMethod), ID: 1, Body: (&wire.Atomics{All: []wire.Atomic{{Word: anyKey, Operand: 1}}}).Append(nil)},
		wire.InboxService:   (&wire.Notice{Method: wire.NotifyMethod, Serial: wire.Serial{Number: 1}, Target: anyKey, Data: []byte("hello")}).Message(),
		wire.ControlService: {Code: byte(wire.RoomMethod), Body: anyKey.Append(nil)},
		wire.GateService:    {Code: byte(wire.RequestMethod), Body: (&wire.Wait{Counter: anyKey, Write: true}).Append(nil)},
		wire.MappedService:  {Code: byte(wire.MapMethod), Body: anyKey.Append(nil)},
		wire.StageService: {Code: byte(wire.UnpackMethod), Body: (&wire.Chunk{
			Buffer: anyKey, Shape: []int64{10}, Run: 1, View: stride.View{Strides: []int64{2}},
		}).Append(nil)},
	} {
		f.Add(byte(service), request.Append(nil))
	}
	f.Add(byte(wire.VerbsService), (&wire.Message{Code: byte(wire.ListMethod)}).Append(nil))
	f.Fuzz(func(t *testing.T, service byte, data []byte) {
		conn := dial(t, "unix", fmt.Sprintf("@monarch_rdma/%x", h.Owner.Instance.Alias())).(*net.UnixConn)
		go func() {
			_, _ = conn.Write(append(hello(h, wire.Service(service)), bytes.ReplaceAll(data, anyKey.Key[:], h.Key[:])...))
			_ = conn.CloseWrite()
		}()
		say(t, conn)
		require.True(t, g.intact() && bytes.Equal(pattern(100, 1), g.inner()))
	})
}

// FuzzHolder answers a real holder's read with anything at all.
func FuzzHolder(f *testing.F) {
	b, err := newManager(f, settingsFor("tcp")).Expose(make([]byte, 8))
	require.NoError(f, err)
	header := wire.Header{Kind: wire.Read, Count: 1}.Append(nil)
	f.Add(slices.Concat(header, []byte("\x00eight by\x00")))
	f.Add(slices.Concat(header, []byte("\x00far more than the eight bytes asked for")))
	f.Add(slices.Concat(header, []byte("\xee\xee")))
	f.Add(binary.LittleEndian.AppendUint64(bytes.Repeat([]byte{0xff}, 24), 1<<60))
	f.Add(header[:9])
	f.Add(append(wire.Header{Kind: wire.Read, Count: 1, Sequence: 1}.Append(nil), "\x00not ours\x00"...))
	f.Fuzz(func(t *testing.T, reply []byte) {
		liar := serve(t, func(conn net.Conn) {
			_, _ = conn.Write(append((&wire.Welcome{Version: wire.Version, Instance: handleOf(t, b).Owner.Instance}).Append(nil), reply...))
			_, _ = io.Copy(io.Discard, conn)
		})
		dst := newGuarded(make([]byte, 8))
		brief, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		if newManager(t, settingsFor("tcp")).Read(brief, dst.inner(), elsewhere(t, b, nil, liar)) == nil {
			require.True(t, bytes.HasPrefix(reply, slices.Concat(header, []byte{0}, dst.inner(), []byte{0})))
		}
		require.True(t, dst.intact())
	})
}

// serveTLS runs a TLS server that has a key of its own.
func serveTLS(t testing.TB) string {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	blank := new(x509.Certificate)
	der, err := x509.CreateCertificate(rand.Reader, blank, blank, public, private)
	require.NoError(t, err)
	config := &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}}
	return serve(t, func(conn net.Conn) { _, _ = io.Copy(io.Discard, tls.Server(conn, config)) })
}
