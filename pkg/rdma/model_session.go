package rdma

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"monarch_rdma/internal/model"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// ErrChanged is the failure of a [PlanOptions.Fixed] plan whose model has changed.
var ErrChanged = session.ErrChanged

// ModelSession is a holder's side of a model. It follows the owners' tables as they change,
// and is safe for concurrent use.
type ModelSession struct {
	manager *Manager
	model   *session.Model
}

// OpenModel connects nothing yet.
func (m *Manager) OpenModel(handle Model) (*ModelSession, error) {
	if handle.merged == nil {
		return nil, errZeroModel
	}
	return &ModelSession{m, session.Open(holder{manager: m}, handle.handle, handle.merged)}, nil
}

// Latest returns the model with the newest tables that this session has seen.
func (s *ModelSession) Latest() Model { return modelOf(s.model.Latest()) }

func modelOf(view *session.View) Model { return Model{view.Model, view.Merged} }

// onAllRanks describes an operation on a model.
func onAllRanks(operation string, m *session.Model) (subject transfer.Subject) {
	ranks := m.Latest().Ranks
	for i := range ranks {
		subject.Add(operation, ranks[i].Versions.Owner)
	}
	return subject
}

// StartRefresh asks the owners for their tables, for [ModelSession.Latest]. A plan does
// that by itself whenever it runs.
func (s *ModelSession) StartRefresh(timeout time.Duration) (*Transfer, error) {
	return s.manager.performAs(onAllRanks("refresh", s.model), 0, timeout, func(ctx context.Context) (int64, error) { return 0, s.model.Refresh(ctx) })
}

// Wait returns the version that every rank has reached, once that is atLeast or more.
func (s *ModelSession) Wait(ctx context.Context, atLeast int64) (int64, error) {
	return value(ctx, func() (*Transfer, error) { return s.StartWait(atLeast, NoTimeout) })
}

// StartWait is [ModelSession.Wait] as a transfer, whose Value is the result.
func (s *ModelSession) StartWait(atLeast int64, timeout time.Duration) (*Transfer, error) {
	var versions []Buffer
	for _, rank := range s.model.Latest().Ranks {
		versions = append(versions, Buffer{rank.Versions})
	}
	if len(versions) == 1 || slices.ContainsFunc(versions, func(b Buffer) bool { return !b.handle.HasModelService() }) {
		return s.manager.StartWaitAll(versions, atLeast, timeout)
	}
	return s.manager.performAs(onAllRanks("wait", s.model), 0, timeout, func(ctx context.Context) (int64, error) {
		return s.model.Wait(ctx, atLeast, func(versions *wire.Handle, atLeast int64) error {
			_, err := step(ctx, func() (*Transfer, error) { return s.manager.StartWait(Buffer{*versions}, atLeast, NoTimeout) })
			return err
		})
	})
}

// PlanOptions adjust a [ModelPlan].
type PlanOptions struct {
	// Partial leaves out the keys that only one side has, which are otherwise refused.
	Partial bool
	// Fixed makes a run fail with [ErrChanged] if any of the model's keys, shapes or dtypes has
	// changed, even one that the plan does not use. The caller can then plan for the Latest.
	Fixed bool
}

// ModelPlan moves a model to or from some arrays, any number of times. It keeps no
// memory from outside Go's heap alive. Its runs take turns.
type ModelPlan struct {
	session *ModelSession
	kind    wire.Kind
	plan    *session.Plan
	before  *Action // has no operations, only the GPU work to wait for
}

// PlanRead returns a plan that fills arrays with one version. An array may be any box of its
// tensor, and only those bytes move. The error lists every mismatch by key.
func (s *ModelSession) PlanRead(dst []Named[Array], options PlanOptions) (*ModelPlan, error) {
	return s.plan(wire.Read, dst, options)
}

// PlanWrite returns a plan that updates the model from arrays.
func (s *ModelSession) PlanWrite(src []Named[Array], options PlanOptions) (*ModelPlan, error) {
	if slices.ContainsFunc(s.model.Latest().Ranks, func(r wire.Rank) bool { return !r.Writable }) {
		return nil, invalid("cannot write to a model that is read-only, or serves a converted copy or one that a hook makes")
	}
	return s.plan(wire.Write, src, options)
}

func (s *ModelSession) plan(kind wire.Kind, arrays []Named[Array], options PlanOptions) (*ModelPlan, error) {
	request := model.Request{Kind: kind, Locals: make([]model.Local, len(arrays)), Strict: !options.Partial, Choice: s.manager.choice()}
	memory := make([]session.Memory, len(arrays))
	for i := range arrays {
		a := &arrays[i].Value
		request.Locals[i] = model.Local{Key: arrays[i].Key, Local: *a.local(), Address: transport.AddressOf(a.Data)}
		memory[i] = session.Memory{Bytes: a.Data, Backing: a.Backing.backing}
	}
	plan, err := s.model.Plan(request, memory, options.Fixed)
	if err != nil {
		return nil, err
	}
	return &ModelPlan{s, kind, plan, s.manager.NewAction()}, nil
}

// After is [Action.After].
func (p *ModelPlan) After(g GPU, stream uintptr) error { return p.before.After(g, stream) }

// Release is [Action.Release].
func (p *ModelPlan) Release() { p.plan.Release() }

// Run returns the version that it has read or made. It logs what [ModelTransfer.Warnings] would give.
func (p *ModelPlan) Run(ctx context.Context) (int64, error) {
	return p.session.manager.runModel(ctx, p.Start)
}

func (m *Manager) runModel(ctx context.Context, start func(time.Duration) (*ModelTransfer, error)) (int64, error) {
	timeout := NoTimeout
	if deadline, ok := ctx.Deadline(); ok { // which the owners need to know
		timeout = max(time.Until(deadline), 1)
	}
	t, err := start(timeout)
	if err != nil {
		return 0, err
	}
	err = t.Wait(ctx)
	for _, warning := range t.Warnings() { // even after a failure, since they will not come again
		m.log(slog.LevelWarn, "%s", warning)
	}
	if err != nil {
		return 0, err
	}
	return t.Value(), nil
}

// ModelTransfer is a run of a [ModelPlan], or a [Replica]'s pull or fetch. Its Value is the version.
type ModelTransfer struct {
	*Transfer
	result session.Result
}

// Start is [ModelPlan.Run] without the wait. If this process is frozen, the owners go on
// without it once the timeout has passed.
func (p *ModelPlan) Start(timeout time.Duration) (t *ModelTransfer, err error) {
	t = new(ModelTransfer)
	t.Transfer, err = p.before.startGated(onAllRanks(p.kind.String(), p.session.model), p.plan.Size(), timeout,
		func(ctx context.Context, deadline time.Time) (_ int64, err error) {
			t.result, err = p.plan.Run(ctx, deadline)
			return t.result.Version, err
		})
	if err != nil {
		return nil, err
	}
	return t, nil
}

// Model returns the tables and outlines of the version, once the transfer has succeeded.
func (t *ModelTransfer) Model() Model {
	if !t.Ended() || t.Err() != nil || t.result.View == nil {
		return Model{}
	}
	return modelOf(t.result.View)
}

// Warnings returns, once the transfer has ended, the likely mistakes that it has found:
// tensors that differ between ranks, or that differ there and are tied here. Each is
// looked for once in each generation of the tables.
func (t *ModelTransfer) Warnings() []string {
	if !t.Ended() {
		return nil
	}
	return t.result.Warnings
}
