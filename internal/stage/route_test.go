package stage

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

func TestALostStageIsNotADroppedBuffer(t *testing.T) {
	server := NewServer(region.NewTable(), func() wire.Routes { return wire.TCP })
	listener, err := link.Listen(link.Binding{Host: "127.0.0.1"}, map[wire.Service]link.Service{wire.StageService: server.Service()})
	require.NoError(t, err)
	defer listener.Close()
	op := transport.Op{Remote: wire.Range{ID: 1, Size: 256}, Local: make([]byte, 256)}

	for name, write := range map[string]func(context.Context, *Client) error{
		"to a GPU": func(ctx context.Context, c *Client) error {
			r, pieces := route{client: c, gpus: transport.GPUs{Remote: 1}}, []transport.Piece{{Op: &op, Size: 256}}
			transport.FailAll(pieces, r.move(ctx, &transport.Job{Kind: wire.Write}, pieces))
			return pieces[0].Err
		},
		"strided": func(ctx context.Context, c *Client) error {
			view := stride.View{Strides: []int64{2}}
			return c.Run(ctx, &Job{Kind: wire.Write, Op: op, Plan: stride.Plan{Shape: []int64{128}, Run: 1, Local: view, Remote: view}}, new(atomic.Int64))
		},
	} {
		ctx, cancel := context.WithCancelCause(t.Context())
		loseAndTimeOut := func(context.Context, wire.Kind, wire.Routes, wire.GPU, []transport.Op) map[int]error {
			cancel(fault.Timeout)
			return map[int]error{0: wire.Unknown.Err()}
		}
		client := NewClient(link.NewPeer(listener.Owner(), false), loseAndTimeOut)
		require.Equal(t, fault.Timeout, fault.KindOf(write(ctx, client)), name)
	}
}
