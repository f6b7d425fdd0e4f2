package bindings

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/model"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/replica"
	sessions "monarch_rdma/internal/session"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// ranksAtOnce bounds the descriptors that an inspection has open.
const ranksAtOnce = 256

// InspectModel starts asking a model's owners what they are doing, and gives each the timeout. It
// takes no place at their gates. Its value is a [modelReport], whatever has become of them.
func InspectModel(ticket int64, timeout float64, handle, handleSize int64) (int64, error) {
	var m wire.Model
	if _, err := nothing(func() (err error) {
		m, err = wire.ParseModel(memory(handle, handleSize))
		return err
	}); err != nil {
		return 0, err
	}
	return inBackground(ticket, func() (any, error) { return inspect(&m, duration(timeout)) })
}

func inspect(m *wire.Model, timeout time.Duration) (*modelReport, error) {
	inHandle, err := model.Merge(model.Tables(m))
	if err != nil {
		return nil, err
	}
	report := &modelReport{Ranks: make([]rankReport, len(m.Ranks))}
	var group errgroup.Group
	group.SetLimit(ranksAtOnce)
	for i := range m.Ranks {
		group.Go(func() (err error) {
			defer panics.Catch(&err)
			report.Ranks[i] = inspectRank(&m.Ranks[i], i == 0, timeout)
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	report.Replicas, report.Version = report.Ranks[0].replicas, versionOf(report.Ranks)
	merged, err := model.Merge(model.Tables(m))
	if err != nil { // some ranks have changed their tables, and the others not yet
		merged, report.Error = inHandle, new(err.Error())
	}
	report.Tensors = tensorsOf(merged)
	return report, nil
}

// inspectRank also brings the rank's table up to date.
func inspectRank(rank *wire.Rank, withReplicas bool, timeout time.Duration) rankReport {
	ctx, stop := context.WithTimeout(context.Background(), timeout)
	defer stop()
	peer := link.NewPeer(rank.Versions.Owner, manager.Settings().Encrypt)
	defer peer.Close()
	found, err := sessions.Inspect(ctx, peer, rank)
	report := describeRank(rank, found)
	if err == nil && withReplicas && rank.Versions.HasModelService() {
		var roster wire.Roster
		if roster, err = replica.List(ctx, peer, rank.Versions.Range); err == nil {
			report.replicas = describeReplicas(roster)
		}
	}
	if err == nil {
		report.Route, err = routeTo(ctx, &rank.Versions)
	}
	switch {
	case err == nil:
		return report
	case ctx.Err() != nil:
		report.State, err = "silent", fmt.Errorf("no answer within %v: its process is frozen or overloaded, or the network is down", timeout)
		if trouble := peer.Trouble(); trouble != nil {
			err = fmt.Errorf("%w (%w)", err, trouble)
		}
	case errors.Is(err, rdma.ErrDropped):
		report.State, err = "dropped", errors.New("its owner is running, but has dropped this model")
	case found.State == nil:
		report.State = "unreachable"
	}
	report.Error = new(err.Error())
	return report
}

func routeTo(ctx context.Context, versions *wire.Handle) (*string, error) {
	buffer, err := rdma.ParseBuffer(versions.Append(nil))
	if err != nil {
		return nil, err
	}
	route, err := manager.Transport(ctx, buffer)
	if err != nil {
		return nil, err
	}
	return &route, nil
}

// versionOf returns the version that every rank has reached, or nil unless they have all said.
func versionOf(ranks []rankReport) *int64 {
	var states []wire.GateState
	for i := range ranks {
		if ranks[i].gate == nil {
			return nil
		}
		states = append(states, *ranks[i].gate)
	}
	_, version := gate.Slowest(states)
	return &version
}

// LatestTensors returns the generation of the newest tables that a session knows, and a [tensorReport] for each key.
func LatestTensors(id int64) (string, error) {
	return document(func() (any, error) {
		latest := object[*session](id).Latest()
		handle, err := latest.MarshalBinary()
		if err != nil {
			return nil, err
		}
		m, err := wire.ParseModel(handle)
		if err != nil {
			return nil, err
		}
		merged, err := model.Merge(model.Tables(&m))
		return []any{latest.Generation(), tensorsOf(merged)}, err
	})
}

func tensorsOf(m *model.Merged) []tensorReport {
	all, firstAt := []tensorReport{}, map[string]string{}
	for _, key := range m.Keys {
		t := m.Tensor(key)
		report := tensorReport{
			Key: key, DType: t.DType, ItemSize: t.ItemSize, Shape: append([]int64{}, t.Shape...), Bytes: shard.Elements(t.Shape) * t.ItemSize,
		}
		place := fmt.Append(nil, t.DType, t.Shape)
		for i, s := range t.Shards {
			place = fmt.Append(place, s.Buffer.Owner.Instance, s.Buffer.ID, int64(s.Buffer.Offset)+s.Offset, s.Origin, s.Shape, s.Strides)
			report.Ranks = append(report.Ranks, t.Sources[i].Rank)
		}
		report.Ranks = slices.Compact(report.Ranks)
		if first, seen := firstAt[string(place)]; !seen {
			firstAt[string(place)] = key
		} else if report.Bytes > 0 {
			report.TiedTo = &first
		}
		all = append(all, report)
	}
	return all
}
