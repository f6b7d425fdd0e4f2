package rdma

import (
	"context"
	"log/slog"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/replica"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/wire"
)

// replicaHost is a manager as a [replica.Host].
type replicaHost struct{ holder }

func (h replicaHost) Blocks(owner *wire.Owner) *link.Client {
	return h.manager.link(owner).blockService
}
func (h replicaHost) Allowed() wire.Routes  { return h.manager.routes() }
func (h replicaHost) Choice() shard.Choice  { return h.manager.choice() }
func (h replicaHost) Stats() *replica.Stats { return &h.manager.replicas }

func (h replicaHost) Route(ctx context.Context, buffer *wire.Handle) (wire.Routes, error) {
	route, err := h.manager.route(ctx, buffer)
	if route&wire.SameHost != 0 {
		route = wire.Memory
	}
	return route, err
}

func (h replicaHost) Server() (*replica.Server, error) {
	s, err := h.manager.serve()
	if err != nil {
		return nil, err
	}
	return s.blocks, nil
}

func (h replicaHost) Expose(data []byte, gpu *cuda.Device) (wire.Handle, error) {
	b, err := h.manager.Expose(data, ReadOnly(), OnGPU(GPU{gpu}))
	return b.handle, err
}

func (replicaHost) NewShared(size int64) ([]byte, func(), error) {
	s, err := NewShared(int(size))
	if err != nil {
		return nil, nil, err
	}
	return s.Bytes(), s.Free, nil
}

func (replicaHost) CountInline(ctx context.Context, bytes int64) {
	transfer.From(ctx).Count(wire.TCP, 1, uint64(bytes))
}

func (replicaHost) CountWith(ctx context.Context, bytes func() (done, total int64)) {
	transfer.From(ctx).Progress().CountWith(bytes)
}

func (h replicaHost) Log(level slog.Level, format string, args ...any) {
	h.manager.log(level, format, args...)
}
