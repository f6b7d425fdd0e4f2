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
	// More threads than maxCopiers add no memory bandwidth.
	maxCopiers = 16
	// A call cannot be interrupted, so maxCall bounds the wait for a timeout or
	// a drop. Below minCall, another thread costs more than it saves.
	minCall = 128 << 10
	maxCall = 4 << 20
	// Calls shrink to tailCall as a job ends, so that its copiers finish together.
	tailCall = 512 << 10
	// longJob is where a destination stops fitting in the cache.
	longJob = 16 << 20
	// spinTime is how long one copier stays awake for the next job.
	spinTime = 50 * time.Microsecond
)

// pool spreads jobs over a bounded number of copiers. A copier is a goroutine that lives
// while there is work, or a waiter that helps.
type pool struct {
	limit int

	mu       sync.Mutex
	queue    transport.Queue
	copying  int
	starting int // goroutines started that have not yet looked for work
	spinning bool
	added    atomic.Uint64
}

func newPool() *pool { return &pool{limit: min(transport.Cores, maxCopiers)} }

func (p *pool) add(job *transport.Job) {
	p.mu.Lock()
	defer p.mu.Unlock()
	limit := p.limit
	if p.queue.Front() == nil && p.copying == 0 && job.Size <= maxCall {
		limit = max(limit-1, 1) // leave room for the job's waiter, which is awake already
	}
	p.queue.Push(job)
	p.added.Add(1)
	p.startCopiers(max(int(job.Size/minCall), len(job.Ops)/128, 1), limit)
}

func (p *pool) startCopiers(copiers, limit int) {
	for ; copiers > 0 && p.copying+p.starting < limit; copiers-- {
		p.starting++
		panics.Go(p.work)
	}
}

func (p *pool) work() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for more := true; more; more = p.spinForJob() {
		p.starting--
		p.copyJobs(p.queue.Front)
	}
}

// spinForJob reports whether another job has come within a moment, for which this copier
// then counts as starting. The caller holds mu.
func (p *pool) spinForJob() bool {
	if p.spinning || p.queue.Front() != nil {
		return false
	}
	added := p.added.Load()
	p.spinning, p.starting = true, p.starting+1
	p.mu.Unlock()
	spin.Until(spinTime, func() bool { return p.added.Load() != added })
	p.mu.Lock()
	if p.spinning = false; p.added.Load() == added && p.queue.Front() == nil {
		p.starting--
		return false
	}
	return true
}

func (p *pool) help(job *transport.Job, wait time.Duration) {
	if wait <= 0 {
		return
	}
	start, more := time.Now(), true
	p.mu.Lock()
	defer p.mu.Unlock()
	p.copyJobs(func() *transport.Job {
		// With other jobs waiting, leave the copying to a goroutine, which gives each its turn.
		if more = more && p.queue.Only(job) && time.Since(start) < wait; more {
			return job
		}
		return nil
	})
	if p.queue.Front() != nil {
		p.startCopiers(1, p.limit)
	}
}

// copyJobs copies until next returns no job, unless the pool is at its limit.
// The caller holds mu.
func (p *pool) copyJobs(next func() *transport.Job) {
	if p.copying == p.limit {
		return
	}
	p.copying++
	defer func() { p.copying-- }()
	for job := next(); job != nil; job = next() {
		p.copyOnce(job)
	}
}

func (p *pool) copyOnce(job *transport.Job) {
	shares := 2 * p.limit
	call := calls.Get().(*call)
	call.long = job.Size >= longJob
	size := min(max(job.Size/uint64(shares), minCall), maxCall)
	size = min(size, max(job.Uncut()/uint64(shares), tailCall)&^(minCall-1))
	call.pieces = p.queue.Cut(job, call.pieces[:0], size, min(max(len(job.Ops)/shares, 64), maxPieces))
	p.mu.Unlock()
	defer p.mu.Lock()
	finish(job, call)
}
