package rdma

import (
	"context"
	"errors"

	"monarch_rdma/internal/stage"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// staged is a tensor that goes through package stage.
type staged struct {
	peer *peer
	job  stage.Job
}

// runStaged moves one staged tensor. The caller has a hold.
func (t *Transfer) runStaged(s *staged) {
	if gpusOf(&s.job.Op, s.job.GPU) != (transport.GPUs{}) {
		t.manager.noteStaging(s.job.Kind, func() string { return "its contiguous runs are too short to go directly" })
	}
	t.spawn(func(ctx context.Context) []Failure {
		if err := s.peer.stages.Run(ctx, &s.job); err != nil {
			return []Failure{t.manager.failureWithin(s.job.Op.Index, s.job.Kind, s.peer.Owner, err)}
		}
		return nil
	})
}

// failureWithin is the failure of an operation for an error that may be that of one of its moves.
func (m *Manager) failureWithin(index int, kind wire.Kind, owner *wire.Owner, err error) Failure {
	failure, ok := errors.AsType[Failure](err)
	if !ok {
		failure = m.failure(kind.String(), owner, err)
	}
	failure.Index = index
	return failure
}

// move is the peer's [stage.Mover].
func (p *peer) move(ctx context.Context, kind wire.Kind, offers wire.Routes, remote wire.GPU, ops []transport.Op) map[int]error {
	g := group{groupKey: groupKey{p.between(gpusOf(&ops[0], remote)), offers, kind}, ops: ops}
	for i := range ops {
		g.size += ops[i].Remote.Size
	}
	err := run(ctx, func() (*Transfer, error) {
		t, err := p.manager.newTransfer(1, NoTimeout)
		if err == nil {
			t.inner = true
			t.dispatch(g, choice{offers: offers, allowed: p.manager.routes()})
			t.detach()
		}
		return t, err
	})
	failed := map[int]error{}
	if batch, ok := errors.AsType[*TransferError](err); ok {
		for _, f := range batch.Failures {
			failed[f.Index] = f
		}
	} else if err != nil {
		for i := range ops {
			failed[ops[i].Index] = err
		}
	}
	return failed
}
