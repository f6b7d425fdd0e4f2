package plan

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/route"
	"monarch_rdma/internal/stage"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/tcp"
	"monarch_rdma/pkg/verbs"
)

// rig is an owner that serves TCP on loopback, and a holder of it. Between them is also
// wire.Memory, as a route whose jobs the test carries by hand.
type rig struct {
	*Owner
	t        *testing.T
	regions  *region.Table
	listener *link.Listener
	byHand   chan *transport.Job
	dialling func(context.Context) error // if not nil, it precedes each dial
}

const routes = wire.Memory | wire.TCP

func newRig(t *testing.T) *rig {
	r := &rig{t: t, regions: region.NewTable(), byHand: make(chan *transport.Job, 8)}
	server := tcp.NewServer(r.regions, wire.TCP, func() bool { return true }, nil)
	r.regions.Export(server)
	var err error
	r.listener, err = link.Listen(link.Binding{Host: "127.0.0.1"}, map[wire.Service]link.Service{
		wire.ControlService: link.Control(nil),
		wire.TCPService:     server.Service(),
		wire.StageService:   stage.NewServer(r.regions, func() wire.Routes { return wire.TCP }).Service(),
	})
	require.NoError(t, err)
	t.Cleanup(r.listener.Close)

	dialTCP := tcp.NewDialer(func() tcp.Options { return tcp.Options{MaxChunk: 1 << 20} })
	router := &route.Router{
		Allowed:   func() wire.Routes { return routes },
		HugePages: func() bool { return true },
		Dialer: func(route wire.Routes, _ transport.GPUs) transport.Dialer {
			return func(ctx context.Context, peer *link.Peer) (transport.Conn, error) {
				if r.dialling != nil {
					if err := r.dialling(ctx); err != nil {
						return nil, err
					}
				}
				if route == wire.TCP {
					return dialTCP(ctx, peer)
				}
				return handConn(r.byHand), nil
			}
		},
		Closed:        func() bool { return false },
		Log:           func(slog.Level, string, ...slog.Attr) {},
		VerbsOptions:  func() *verbs.Options { return nil },
		VerbsDisabled: func() bool { return true },
	}
	transfers := &transfer.Registry{Trouble: func(*wire.Owner) error { return nil }}
	r.Owner = NewOwner(link.NewPeer(r.listener.Owner(), false), router, transfers, true)
	t.Cleanup(r.Close)
	return r
}

type handConn chan *transport.Job

func (c handConn) Start(job *transport.Job)         { c <- job }
func (handConn) Help(*transport.Job, time.Duration) {}
func (handConn) Cancel(*transport.Job)              {}
func (handConn) Broken() bool                       { return false }
func (handConn) Close()                             {}

// expose returns a buffer of random bytes, and those.
func (r *rig) expose(size int, offers wire.Routes) (*wire.Handle, []byte) {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(r.regions.Count()), byte(size)}).Read(data)
	exposed, err := r.regions.Expose(data, nil, wire.Writable, offers, nil)
	require.NoError(r.t, err)
	whole := wire.Range{ID: exposed.ID, Key: exposed.Key, Size: uint64(size)}
	return &wire.Handle{Range: whole, Owner: r.listener.Owner(), Access: wire.Writable, Offers: offers}, data
}

func (r *rig) add(b *Batch, block Block, source Source) {
	var bound Bound
	require.NoError(r.t, bound.Bind(&block, source))
	b.Add(r.Owner, &bound)
}

// addRead adds a read of a new buffer, and returns both sides.
func (r *rig) addRead(b *Batch, index, size int, offers wire.Routes) (local, remote []byte) {
	buffer, remote := r.expose(size, offers)
	local = make([]byte, size)
	r.add(b, Block{Index: index, Kind: wire.Read, Memory: local}, Source{Buffer: buffer})
	return local, remote
}

func (r *rig) start(b *Batch) *transfer.Transfer {
	x := new(transfer.Transfer)
	require.NoError(r.t, r.transfers.Begin(x, 2, 30*time.Second))
	x.Progress().Expect(b.Size())
	new(Run).Start(x, b, routes)
	x.Detach()
	return x
}

func (r *rig) nextJob() *transport.Job {
	select {
	case job := <-r.byHand:
		return job
	case <-time.After(30 * time.Second):
		r.t.Fatal("no job was started")
		return nil
	}
}

func cut(job *transport.Job, size uint64) []transport.Piece {
	pieces, _ := job.Cut(nil, size, 1)
	return pieces
}

// carry reads a job's next piece of up to that size, or fails it with err.
func (r *rig) carry(job *transport.Job, size uint64, err error) {
	pieces := cut(job, size)
	if p := &pieces[0]; err == nil {
		copy(p.Local(), r.regions.Find(p.Op.Remote.ID).Data[p.Remote().Offset:])
	}
	transport.FailAll(pieces, err)
	job.Settle(pieces)
}
