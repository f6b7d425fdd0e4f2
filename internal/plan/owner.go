package plan

import (
	"context"
	"errors"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/route"
	"monarch_rdma/internal/stage"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Owner is a holder's means of moving blocks to and from one owner.
type Owner struct {
	Routes    *route.Table // between the two hosts
	transfers *transfer.Registry
	stages    *stage.Client
}

// NewOwner connects nothing yet. With quiet, its choices of route are not logged.
func NewOwner(peer *link.Peer, router *route.Router, transfers *transfer.Registry, quiet bool) *Owner {
	o := &Owner{transfers: transfers}
	o.stages = stage.NewClient(peer, o.move)
	o.Routes = router.NewTable(peer, route.Options{Staging: o.stages.Dialer, Quiet: quiet})
	return o
}

// Close ends its connections.
func (o *Owner) Close() {
	o.Routes.Close()
	o.stages.Close()
}

func (o *Owner) keyOf(block *Bound) groupKey {
	return groupKey{o, o.Routes.Between(block.gpus()), block.offers, block.kind}
}

// Try moves a small block of plain bytes within the call, if its route is connected and needs
// nothing of the owner. It reports whether it has. If not, a [Run] finds out why.
// onHeap is as in [transport.Immediate].
func (o *Owner) Try(block *Bound, onHeap bool) bool {
	return block.strides == nil && o.keyOf(block).try(&block.op, onHeap)
}

func (k groupKey) try(op *transport.Op, onHeap bool) bool {
	if op.Remote.Size > transport.InlineSize || k.owner.transfers.Closed() {
		return false
	}
	_, conn := k.routes.Best(route.Choice{Offers: k.offers, Allowed: k.routes.Router.Allowed()})
	if c, ok := conn.(transport.Immediate); !ok || !c.Try(k.kind, *op, onHeap) {
		return false
	}
	k.owner.transfers.Stats.Add(wire.Memory, 1, op.Remote.Size)
	return true
}

// move is the [stage.Mover]: staging runs each of its copies as a batch of its own. The bytes
// do not count toward the larger transfer here, but when staging has finished with them.
func (o *Owner) move(ctx context.Context, kind wire.Kind, offers wire.Routes, remote wire.GPU, ops []transport.Op) map[int]error {
	var step struct {
		transfer.Transfer
		run Run
	}
	err := transfer.ContextError(ctx)
	if err == nil {
		err = o.transfers.BeginStep(&step.Transfer, 1, nil)
	}
	if err == nil {
		var batch Batch
		batch.group(o.keyOf(&Bound{op: ops[0], kind: kind, offers: offers, gpu: remote})).addAll(ops)
		step.run.Start(&step.Transfer, &batch, o.Routes.Router.Allowed())
		step.Detach()
		noteRoutes(ctx, &step.Transfer) // at once, in case it gets stuck; and again, since it may have had to dial
		err = step.Wait(ctx)
		noteRoutes(ctx, &step.Transfer)
	}
	if err == nil {
		return nil
	}
	failed := map[int]error{}
	if all, ok := errors.AsType[*fault.TransferError](err); ok {
		for _, f := range all.Failures {
			failed[f.Index] = f
		}
		return failed
	}
	for i := range ops {
		failed[ops[i].Index] = err
	}
	return failed
}

func noteRoutes(ctx context.Context, step *transfer.Transfer) {
	if larger := transfer.From(ctx); larger != nil {
		larger.Progress().Take(step.Progress().Taken())
	}
}
