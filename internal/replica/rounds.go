package replica

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/zeebo/xxh3"

	"monarch_rdma/internal/chain"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/wire"
)

// rounds is an owner's side of sharing one model: a schedule, and the replicas' addresses.
type rounds struct {
	began time.Time

	mu       sync.Mutex
	schedule chain.Schedule
	members  map[uint64]*member
	// With no snapshots: the first replica that would have shared, and whether the log has said so.
	first   uint64
	advised bool
}

type member struct {
	round   uint64
	contact wire.Handle
	changed chan struct{} // has one if its sources may have changed since it was told them
}

func (s *Server) findRounds(body []byte) (r *rounds, report wire.Report, _ wire.Status) {
	report, err := wire.ParseReport(body)
	if err != nil {
		return nil, report, wire.BadRequest
	}
	s.withKey(&report.Gate, func() {
		if r = s.rounds[report.Gate.ID]; r == nil {
			r = &rounds{began: time.Now(), members: map[uint64]*member{}}
			r.schedule.OwnerHost = link.Here()
			r.schedule.OnForget = func(id uint64) { delete(r.members, id) }
			s.rounds[report.Gate.ID] = r
		}
	})
	if r == nil {
		return nil, report, wire.Unknown
	}
	return r, report, wire.OK
}

func (s *Server) report(ctx context.Context, body []byte) (wire.Status, []byte) {
	r, report, status := s.findRounds(body)
	if r == nil {
		return status, nil
	}
	if report.Round == 0 {
		if r.secondWouldShare(report.Member) {
			s.log(slog.LevelWarn, "several replicas each read a whole model from this process, and its updates wait for them. With snapshots=2, "+
				"about one copy would leave it however many they are, later versions would go as deltas, and no update would wait")
		}
		return wire.OK, nil
	}
	changed := r.note(&report)
	sources := r.sources(report.Member)
	for expired := time.After(chain.Interval); sources.Digest == report.Known; {
		select {
		case <-changed:
		case <-expired:
			report.Known = 0
		case <-ctx.Done():
			return wire.Unknown, nil
		}
		sources = r.sources(report.Member)
	}
	return wire.OK, sources.Append(nil)
}

func (r *rounds) secondWouldShare(id uint64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.first == 0 {
		r.first = id
	}
	if r.advised || r.first == id {
		return false
	}
	r.advised = true
	return true
}

// note gives a report to the schedule. It returns what hears of changes until the member's next.
func (r *rounds) note(report *wire.Report) <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.wake(r.schedule.Report(time.Since(r.began), chain.Report{
		Member: report.Member, Round: report.Round, Layout: report.Layout, Host: report.Host, Serves: report.Contact.Owner != nil,
		Done: report.Done, Total: report.Total, Starved: report.Starved, Failed: report.Failed,
	}))
	m := &member{report.Round, report.Contact, make(chan struct{}, 1)}
	if _, members := r.schedule.Sources(report.Member); members > 0 { // or it has been turned away
		r.members[report.Member] = m
	}
	return m.changed
}

// wake is called with mu held.
func (r *rounds) wake(ids []uint64) {
	for _, id := range ids {
		if m := r.members[id]; m != nil {
			select {
			case m.changed <- struct{}{}:
			default:
			}
		}
	}
}

func (r *rounds) sources(id uint64) wire.Sources {
	r.mu.Lock()
	defer r.mu.Unlock()
	named, members := r.schedule.Sources(id)
	sources := wire.Sources{Members: int64(members)}
	var name []byte
	for _, source := range named {
		if m := r.members[source.Member]; m != nil && m.contact.Owner != nil {
			sources.All = append(sources.All, wire.Source{Member: source.Member, Layout: source.Layout, Contact: m.contact})
			name = appendNumbers(name, int64(source.Member))
		}
	}
	sources.Digest = xxh3.Hash(name) | 1
	return sources
}

func (s *Server) quit(_ context.Context, body []byte) (wire.Status, []byte) {
	r, report, status := s.findRounds(body)
	if r == nil {
		return status, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if m := r.members[report.Member]; m != nil && m.round == report.Round { // or its report of a later round has come first
		r.wake(r.schedule.Leave(report.Member))
	}
	return wire.OK, nil
}
