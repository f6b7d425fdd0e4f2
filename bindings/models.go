package bindings

import (
	"sync"

	"monarch_rdma/internal/model"
	"monarch_rdma/pkg/rdma"
)

// session is a holder's side of a model.
type session struct {
	*rdma.ModelSession
	handle rdma.Model

	mu      sync.Mutex
	unheard []string // the warnings of runs that have failed, which will not be found again
}

func (s *session) keepWarnings(warnings []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unheard = append(s.unheard, warnings...)
}

func (s *session) takeWarnings() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	warnings := append([]string{}, s.unheard...)
	s.unheard = nil
	return warnings
}

type modelPlan struct {
	*rdma.ModelPlan
	session *session
}

// OpenModel checks a handle, and returns a session. It connects nothing.
func OpenModel(handle, handleSize int64) (int64, error) {
	return number(func() (int64, error) {
		m, err := rdma.ParseModel(memory(handle, handleSize))
		if err != nil {
			return 0, err
		}
		s, err := manager.OpenModel(m)
		if err != nil {
			return 0, err
		}
		return objects.add(&session{ModelSession: s, handle: m}), nil
	})
}

// MergeModels takes a list of sessions, and returns the handle of all their ranks.
func MergeModels(sessions string) (string, error) {
	return document(func() (any, error) {
		ids, err := parse[[]int64](sessions)
		if err != nil {
			return nil, err
		}
		parts := make([]rdma.Model, len(ids))
		for i, id := range ids {
			parts[i] = object[*session](id).handle
		}
		return bytesOf(rdma.MergeModels(parts...))
	})
}

// ModelIsChanging is [rdma.Model.Changing].
func ModelIsChanging(id int64) (int64, error) {
	return number(func() (int64, error) { return flag(object[*session](id).handle.Changing()), nil })
}

// ModelKeys returns those of a session's handle.
func ModelKeys(id int64) (string, error) {
	return document(func() (any, error) { return append([]string{}, object[*session](id).handle.Keys()...), nil })
}

// ModelTensor returns the handle of the tensor that has a key, or null.
func ModelTensor(id, key, keySize int64) (string, error) {
	return document(func() (any, error) {
		t, ok := object[*session](id).handle.Tensor(string(memory(key, keySize)))
		if !ok {
			return nil, nil
		}
		return t.MarshalBinary()
	})
}

// LatestOutlines returns the generation of the newest tables that a session knows, and the
// ranks' outlines.
func LatestOutlines(id int64) (string, error) {
	return document(func() (any, error) {
		m := object[*session](id).Latest()
		return []any{m.Generation(), m.Outlines()}, nil
	})
}

// LatestTable is LatestOutlines with each key's shape and dtype, and whether it is numpy's.
func LatestTable(id int64) (string, error) {
	return document(func() (any, error) {
		m := object[*session](id).Latest()
		rows := [][]any{}
		for _, key := range m.Keys() {
			t, _ := m.Tensor(key)
			rows = append(rows, []any{key, t.Shape(), t.DType(), t.FromNumpy()})
		}
		return []any{m.Generation(), m.Outlines(), rows}, nil
	})
}

// RefreshModel starts asking the owners for their tables and outlines.
func RefreshModel(ticket int64, timeout float64, id int64) (int64, error) {
	return start(ticket, func() (*rdma.Transfer, error) { return object[*session](id).StartRefresh(duration(timeout)) })
}

// AwaitVersion starts waiting until every rank has reached a version.
func AwaitVersion(ticket int64, timeout float64, id, atLeast int64) (int64, error) {
	return startValued(ticket, func() (*rdma.Transfer, error) {
		return object[*session](id).StartWait(atLeast, duration(timeout))
	}, valueOf)
}

// Unmatched takes the keys of a read that is not strict, and returns [model.Unmatched]'s warning.
func Unmatched(id int64, keys string) (string, error) {
	return document(func() (any, error) {
		ours, err := parse[[]string](keys)
		return model.Unmatched(ours, object[*session](id).Latest().Keys()), err
	})
}

// PlanModel returns a plan that reads into a list of arrays, or else writes from them. If
// generation is not negative, the list was made for that one of the tables, and the plan is fixed.
func PlanModel(id int64, read, strict bool, generation int64, arrays string) (int64, error) {
	return number(func() (int64, error) {
		named, err := parseArrays(arrays)
		if err != nil {
			return 0, err
		}
		s := object[*session](id)
		plan := s.PlanWrite
		if read {
			plan = s.PlanRead
		}
		p, err := plan(named, rdma.PlanOptions{Partial: !strict, Fixed: generation >= 0})
		switch {
		case generation >= 0 && generation != s.Latest().Generation(): // another thread has just found new tables
			return 0, rdma.ErrChanged
		case err != nil:
			return 0, err
		}
		return objects.add(modelPlan{p, s}), nil
	})
}

// RunPlan starts a plan. Its value is the version, that version's outlines, and warnings:
// its own, and those of the session's runs that have failed since the last good one.
func RunPlan(ticket int64, timeout float64, id int64) (int64, error) {
	return number(func() (int64, error) {
		p := object[modelPlan](id)
		t, err := p.Start(duration(timeout))
		if err != nil {
			return 0, err
		}
		t.AfterEnd(func() {
			if t.Err() != nil {
				p.session.keepWarnings(t.Warnings())
			}
		})
		return issue(ticket, t, sync.OnceValue(func() any {
			return []any{t.Value(), t.Model().Outlines(), append(p.session.takeWarnings(), t.Warnings()...)}
		})), nil
	})
}
