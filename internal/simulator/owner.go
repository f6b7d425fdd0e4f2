package simulator

import (
	"time"

	"monarch_rdma/internal/chain"
)

const (
	messageBytes = 128 // with the network's headers
	hashBytes    = 16  // for each block of a reply
	sourceBytes  = 128 // for each source of an answer, with its addresses
)

type owner struct {
	schedule *chain.Schedule
	host     *host
	busy     time.Duration   // when it can take the next request
	hashed   []time.Duration // by layout and block: when its hash is ready, or 0

	messages, control int
}

// request counts a request and its reply, and returns when the owner has handled it.
func (s *simulation) request(control bool) time.Duration {
	s.owner.messages += 2
	if control {
		s.owner.control += 2
	}
	s.owner.busy = max(s.owner.busy, s.now) + s.MessageTime
	return s.owner.busy
}

// call sends the owner a control message. Those of one replica keep their order.
func (r *replica) call(handle func()) {
	r.lastCall = max(r.lastCall, r.now+r.send(r.host, r.owner.host, messageBytes))
	r.at(r.lastCall, func() { r.at(r.request(true), handle) })
}

// receive is the owner's side of a report. It holds the answer back for an
// Interval, unless there is news.
func (s *simulation) receive(r *replica, report chain.Report) {
	s.set(&r.poll, s.now+chain.Interval)
	s.announce(s.owner.schedule.Report(s.now, report))
	if r.news || report.Done == report.Total {
		s.answer(r)
	}
}

func (s *simulation) announce(changed []uint64) {
	for _, id := range changed {
		r := s.replicas[id-1]
		r.news = true
		if r.poll.slot != 0 {
			s.answer(r)
		}
	}
	if len(changed) > 0 && s.observe != nil {
		s.observe(s.owner.schedule)
	}
}

func (s *simulation) answer(r *replica) {
	s.stop(&r.poll)
	r.news = false
	sources, members := s.owner.schedule.Sources(r.id)
	delay := s.send(s.owner.host, r.host, messageBytes+sourceBytes*int64(len(sources)))
	r.lastAnswer = max(r.lastAnswer, s.now+delay)
	r.when(r.lastAnswer, func() { r.answered(sources, members) })
}

// hashOnce returns when the owner has a batch's hashes.
func (s *simulation) hashOnce(b *batch) time.Duration {
	hashed := s.owner.hashed
	if common, _ := s.span(b.first); !common {
		hashed = hashed[b.replica.layout*s.blocks:]
	}
	ready := s.request(false)
	for block := b.first; block < b.end; block++ {
		if hashed[block] == 0 {
			hashed[block] = s.hash(s.owner.host, s.owner.busy, s.blockSize)
		}
		ready = max(ready, hashed[block])
	}
	return ready
}
