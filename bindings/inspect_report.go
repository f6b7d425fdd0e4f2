package bindings

import (
	"cmp"
	"fmt"
	"slices"

	sessions "monarch_rdma/internal/session"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/wire"
)

// modelReport is the document of `monarch-rdma inspect --json`, which docs/tools.md describes. What is not known is null.
type modelReport struct {
	Version  *int64          `json:"version"`
	Error    *string         `json:"error"`
	Ranks    []rankReport    `json:"ranks"`
	Replicas []replicaReport `json:"replicas"`
	Tensors  []tensorReport  `json:"tensors"`
}

type rankReport struct {
	Owner          string   `json:"owner"`
	Addresses      []string `json:"addresses"`
	State          string   `json:"state"`
	Error          *string  `json:"error"`
	Version        *int64   `json:"version"`
	Newest         *int64   `json:"newest"`
	Snapshots      *int64   `json:"snapshots"`
	Readers        *int64   `json:"readers"`
	WaitingReaders *int64   `json:"waiting_readers"`
	Route          *string  `json:"route"`
	Routes         []string `json:"routes"`
	Devices        []string `json:"devices"`
	Writable       bool     `json:"writable"`
	Tensors        int      `json:"tensors"`
	Bytes          int64    `json:"bytes"`

	gate     *wire.GateState
	replicas []replicaReport
}

type replicaReport struct {
	ID           string           `json:"id"`
	Process      string           `json:"process"`
	State        string           `json:"state"`
	Error        *string          `json:"error"`
	Version      *int64           `json:"version"`
	Fetched      *int64           `json:"fetched"`
	Target       *int64           `json:"target"`
	Share        bool             `json:"share"`
	Routes       []string         `json:"routes"`
	Done         int64            `json:"done"`
	Total        int64            `json:"total"`
	FromOwners   int64            `json:"from_owners"`
	FromReplicas map[string]int64 `json:"from_replicas"`
	Age          float64          `json:"age"`
}

type tensorReport struct {
	Key      string  `json:"key"`
	DType    string  `json:"dtype"`
	ItemSize int64   `json:"itemsize"`
	Shape    []int64 `json:"shape"`
	Bytes    int64   `json:"bytes"`
	Ranks    []int   `json:"ranks"`
	TiedTo   *string `json:"tied_to"`
}

func describeRank(rank *wire.Rank, found sessions.Inspection) rankReport {
	owner := rank.Versions.Owner
	report := rankReport{
		Owner: owner.String(), Addresses: append([]string{}, owner.Addresses...), State: "answering", Routes: routeNames(rank.Versions.Offers),
		Devices: []string{}, Writable: rank.Writable, Tensors: len(rank.Table.Entries), gate: found.State,
	}
	counted := map[string]bool{} // so that tied tensors count once
	for _, entry := range rank.Table.Entries {
		for _, s := range entry.Shards {
			if place := fmt.Sprint(s.Buffer.ID, int64(s.Buffer.Offset)+s.Offset, s.Shape, s.Strides); !counted[place] && !s.Empty() {
				counted[place] = true
				report.Bytes += shard.Elements(s.Shape) * entry.ItemSize
			}
			device := "cpu"
			if s.Buffer.GPU != 0 {
				device = fmt.Sprint("cuda:", int(s.Buffer.GPU)-1)
			}
			if !slices.Contains(report.Devices, device) {
				report.Devices = append(report.Devices, device)
			}
		}
	}
	if found.State != nil {
		report.Version = &found.State.Committed.Version
	}
	if a := found.Activity; a != nil {
		report.State, report.Newest, report.Snapshots = stateOf(a, *report.Version), &a.Newest, &a.Snapshots
		report.Readers, report.WaitingReaders = &a.Readers, &a.WaitingReaders
	}
	return report
}

func stateOf(a *wire.Activity, served int64) string {
	switch {
	case a.Updating:
		return "updating"
	case a.WaitingUpdates > 0:
		return "update_waiting"
	case a.Failed:
		return "update_failed"
	case a.Snapshots > 0 && a.Newest > served:
		return "snapshot_waiting"
	}
	return "ready"
}

var phaseNames = [...]string{wire.Idle: "idle", wire.Awaiting: "waiting", wire.Entering: "queued", wire.Filling: "reading", wire.Closed: "closed"}

func describeReplicas(roster wire.Roster) []replicaReport {
	version := func(n int64) *int64 {
		if n < 0 {
			return nil
		}
		return &n
	}
	all := []replicaReport{}
	for _, r := range roster {
		report := replicaReport{
			ID: fmt.Sprintf("%016x", r.Member), Process: r.Name, State: phaseNames[r.Phase], Share: r.Shares, Routes: routeNames(r.Routes),
			Version: version(r.Version), Fetched: version(r.Fetched), Target: version(r.Target),
			Done: r.Done, Total: r.Total, FromOwners: r.FromOwners, FromReplicas: map[string]int64{}, Age: float64(r.AgeMillis) / 1000,
		}
		for _, c := range r.FromReplicas {
			report.FromReplicas[c.Name] = c.Bytes
		}
		if r.Failure != "" {
			report.Error = &r.Failure
		}
		if r.Disconnected {
			report.State = "disconnected"
		}
		all = append(all, report)
	}
	slices.SortStableFunc(all, func(a, b replicaReport) int { return cmp.Compare(a.Process, b.Process) })
	return all
}

// routeNames is never nil, which JSON would have as null.
func routeNames(routes wire.Routes) []string { return append([]string{}, routes.Names()...) }
