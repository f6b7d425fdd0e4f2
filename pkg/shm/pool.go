package shm

import (
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/spin"
	"monarch_rdma/internal/transport"
)

const (
	// maxCopiers is past where more threads stop adding memory bandwidth.
	maxCopiers = 16
	// A call cannot be interrupted, so maxCall bounds the wait for a timeout or
	// a drop. Below minCall, another thread costs more than it saves.
	minCall = 128 << 10
	maxCall = 4 << 20
	// Calls shrink to tailCall as a job ends, so that its copiers finish together.
	tailCall = 512 << 10
	// longJob is where a destination stops fitting in the cache.
	longJob = 16 << 20
	// attention is how long one copier stays awake for the next job.
	attention = 50 * time.Microsecond
)

// pool spreads jobs over a fixed number of seats. A seat is taken by a
// goroutine that lives while there is work, or by a waiter that helps.
type pool struct {
	seats int

	mu        sync.Mutex
	queue     transport.Queue
	seated    int
	invited   int // goroutines started that have not yet looked for a seat
	attending bool
	added     atomic.Uint64
}

func newPool() *pool { return &pool{seats: min(transport.Cores, maxCopiers)} }

func (p *pool) add(job *transport.Job) {
	p.mu.Lock()
	defer p.mu.Unlock()
	seats := p.seats
	if p.queue.Front() == nil && p.seated == 0 && job.Size <= maxCall {
		seats = max(seats-1, 1) // the last is left for its waiter, who is awake already
	}
	p.queue.Push(job)
	p.added.Add(1)
	p.invite(max(int(job.Size/minCall), len(job.Ops)/128, 1), seats)
}

func (p *pool) invite(copiers, seats int) {
	for ; copiers > 0 && p.seated+p.invited < seats; copiers-- {
		p.invited++
		panics.Go(p.work)
	}
}

func (p *pool) work() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for more := true; more; more = p.attend() {
		p.invited--
		p.sit(p.queue.Front)
	}
}

// attend reports whether another job has come within a moment, for which this copier
// then counts as invited. The caller holds mu.
func (p *pool) attend() bool {
	if p.attending || p.queue.Front() != nil {
		return false
	}
	added := p.added.Load()
	p.attending, p.invited = true, p.invited+1
	p.mu.Unlock()
	spin.Until(attention, func() bool { return p.added.Load() != added })
	p.mu.Lock()
	if p.attending = false; p.added.Load() == added && p.queue.Front() == nil {
		p.invited--
		return false
	}
	return true
}

func (p *pool) help(job *transport.Job, limit time.Duration) {
	if limit <= 0 {
		return
	}
	start, more := time.Now(), true
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sit(func() *transport.Job {
		// With other jobs waiting, the seat is better left to take turns.
		if more = more && p.queue.Only(job) && time.Since(start) < limit; more {
			return job
		}
		return nil
	})
	if p.queue.Front() != nil {
		p.invite(1, p.seats)
	}
}

// sit takes a seat, if one is free, and copies until next has no job for it.
// The caller holds mu.
func (p *pool) sit(next func() *transport.Job) {
	if p.seated == p.seats {
		return
	}
	p.seated++
	defer func() { p.seated-- }()
	for job := next(); job != nil; job = next() {
		p.copyOnce(job)
	}
}

func (p *pool) copyOnce(job *transport.Job) {
	shares := 2 * p.seats
	call := calls.Get().(*call)
	call.long = job.Size >= longJob
	size := min(max(job.Size/uint64(shares), minCall), maxCall)
	size = min(size, max(job.Uncut()/uint64(shares), tailCall)&^(minCall-1))
	call.pieces = p.queue.Cut(job, call.pieces[:0], size, min(max(len(job.Ops)/shares, 64), maxPieces))
	p.mu.Unlock()
	defer p.mu.Lock()
	finish(job, call)
}
