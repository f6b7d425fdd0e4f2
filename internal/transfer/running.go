package transfer

import (
	"maps"
	"time"

	"monarch_rdma/internal/wire"
)

// Subject says what a transfer is, for those who ask what is running.
type Subject struct {
	Operation string
	Owner     *wire.Owner
	Others    []*wire.Owner // only ever appended to, and may have repeats
}

// Add takes in one more operation. A mixture is a "submit".
func (s *Subject) Add(operation string, owner *wire.Owner) {
	if s.Owner == nil {
		s.Operation, s.Owner = operation, owner
		return
	}
	if operation != s.Operation {
		s.Operation = "submit"
	}
	if last := len(s.Others) - 1; owner != s.Owner && (last < 0 || owner != s.Others[last]) {
		s.Others = append(s.Others, owner)
	}
}

// Owners names each once.
func (s *Subject) Owners() []string {
	names, seen := []string{s.Owner.String()}, map[wire.Instance]bool{s.Owner.Instance: true}
	for _, owner := range s.Others {
		if !seen[owner.Instance] {
			names, seen[owner.Instance] = append(names, owner.String()), true
		}
	}
	return names
}

// tracked is what a registry knows of a transfer that has outlived its call.
type tracked struct {
	Subject
	began time.Duration // since clockStart, which takes one reading of the clock where a Time takes two
}

var clockStart = time.Now()

// Running is a transfer that has not ended.
type Running struct {
	Subject
	*Progress
	Age time.Duration
}

// Running lists the transfers, but for those that are steps of others.
func (r *Registry) Running() (all []Running) {
	r.mu.Lock()
	running := maps.Clone(r.running)
	r.mu.Unlock()
	now := time.Since(clockStart)
	for t, known := range running {
		if known.Owner != nil && !t.isStep {
			all = append(all, Running{known.Subject, t.progress, now - known.began})
		}
	}
	return all
}
