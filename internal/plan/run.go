package plan

import (
	"context"
	"errors"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/huge"
	"monarch_rdma/internal/route"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Run is one run of a batch. The zero value is ready to start, once.
type Run struct {
	// Rider, if not nil, is offered to the route of a batch that [Batch.OnlyWritesTo] its owner.
	Rider *transport.Rider

	transfer *transfer.Transfer
	first    attempt // room for the usual case, which so allocates nothing
}

// Start starts every block of a batch on the routes allowed, as work of t. It never waits for
// an owner, though a small copy may be done when it returns. If t has been aborted, the blocks
// fail and nothing is sent. The caller has a hold on t, and may change the batch afterwards.
func (r *Run) Start(t *transfer.Transfer, b *Batch, allowed wire.Routes) {
	r.transfer = t
	if len(b.first.ops) > 0 {
		r.begin(b.first, allowed)
	}
	for _, g := range b.others {
		r.begin(g, allowed)
	}
	for i := range b.staged {
		r.stage(&b.staged[i])
	}
}

func (r *Run) begin(g group, allowed wire.Routes) {
	if g.size >= huge.MinSize && g.kind == wire.Read && g.routes.GPUs.Local == 0 && g.routes.Router.HugePages() {
		for i := range g.ops {
			huge.Expect(g.ops[i].Local)
		}
	}
	r.dispatch(g, route.Choice{Offers: g.offers, Allowed: allowed}, 0)
}

// dispatch starts a group on its best route, and connects that in the background if need be.
// retries is how many connections these operations have lost. The caller has a hold.
func (r *Run) dispatch(g group, c route.Choice, retries int) {
	if chosen, conn := g.routes.Best(c); conn != nil {
		r.launch(g, c, retries, chosen, conn)
		return
	}
	r.transfer.Spawn(func(ctx context.Context) []fault.Failure {
		err := context.Cause(ctx)
		if err == nil {
			var chosen wire.Routes
			var conn transport.Conn
			if chosen, conn, err = g.routes.Connect(ctx, c); err == nil {
				r.launch(g, c, retries, chosen, conn)
				return nil
			}
		}
		return r.failAll(g, err)
	})
}

// failAll ends operations that are on no route.
func (r *Run) failAll(g group, err error) (failures []fault.Failure) {
	failure := r.transfer.Failure(0, g.kind.String(), g.routes.Peer.Owner, err)
	for i := range g.ops {
		failure.Index = g.ops[i].Index
		failures = append(failures, failure)
	}
	return failures
}

// stage moves a tensor through package stage. The caller has a hold.
func (r *Run) stage(s *stagedTensor) {
	if s.gpus != (transport.GPUs{}) {
		s.owner.Routes.Router.NoteStaging(s.job.Kind, func() string { return "its contiguous runs are too short to go directly" })
	}
	r.transfer.Spawn(func(ctx context.Context) []fault.Failure {
		if err := s.owner.stages.Run(ctx, &s.job, &r.transfer.Progress().Done); err != nil {
			return []fault.Failure{r.stagingFailure(s.job.Op.Index, s.job.Kind, s.owner, err)}
		}
		return nil
	})
}

// stagingFailure describes a block that staging could not move. If one of staging's own copies
// failed, that failure is used, since it names the route.
func (r *Run) stagingFailure(index int, kind wire.Kind, owner *Owner, err error) fault.Failure {
	if failure, ok := errors.AsType[fault.Failure](err); ok {
		failure.Index = index
		return failure
	}
	return r.transfer.Failure(index, kind.String(), owner.Routes.Peer.Owner, err)
}
