package stage

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/wire"
)

const (
	// maxStages bounds an owner's memory.
	maxStages = 256
	// A holder that has to give up its only stage may finish its chunk. It has chunkGrace
	// for that, or up to maxChunkTime while the chunk is on its way through a socket.
	chunkGrace   = time.Second
	maxChunkTime = 30 * time.Second
)

// pool shares an owner's stages equally among the holders that want them. Taking one
// back is always safe: its holder asks for another, and does that chunk again.
type pool struct {
	mu    sync.Mutex
	loans []*loan // oldest first
	held  map[wire.HolderID]int
}

// loan is one stream's right to a stage.
type loan struct {
	stream   *link.Stream
	stage    atomic.Pointer[region.Region] // nil until it has one
	recalled atomic.Bool                   // it is to end with its current chunk
	ended    chan struct{}
}

// borrow returns a loan, to be passed to end; or nil if the holder has its share, and
// has to try again.
func (p *pool) borrow(stream *link.Stream) *loan {
	l := &loan{stream: stream, ended: make(chan struct{})}
	var victim *loan
	p.mu.Lock()
	if len(p.loans) >= min(maxStages, fd.Limit()/4) {
		if victim = p.victim(p.held[stream.Holder]); victim == nil {
			p.mu.Unlock()
			return nil
		}
		p.remove(victim)
	}
	victimsLast := victim != nil && p.held[victim.stream.Holder] == 0
	p.loans = append(p.loans, l)
	p.held[stream.Holder]++
	p.mu.Unlock()

	if victimsLast {
		victim.awaitChunk(stream)
	}
	if victim != nil {
		victim.stream.Shutdown()
	}
	return l
}

// victim chooses the loan to end for a holder that has some already: the oldest of the
// holder that has most, if that evens them out. Holders with one each take turns.
func (p *pool) victim(has int) (victim *loan) {
	most := has + 1
	if has == 0 {
		most = 0
	}
	for _, l := range p.loans {
		if held := p.held[l.stream.Holder]; held > most && l.stage.Load() != nil {
			victim, most = l, held
		}
	}
	return victim
}

// awaitChunk gives a loan the time to finish its chunk, unless its successor leaves.
func (l *loan) awaitChunk(successor *link.Stream) {
	l.recalled.Store(true)
	for start := time.Now(); !successor.HungUp(); {
		select {
		case <-l.ended:
			return
		case <-time.After(chunkGrace / 10):
		}
		if waited := time.Since(start); waited > maxChunkTime || waited > chunkGrace && !l.stage.Load().Leased() {
			return
		}
	}
}

func (p *pool) end(l *loan) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.remove(l)
	close(l.ended)
}

// remove is called with mu held.
func (p *pool) remove(l *loan) {
	at := slices.Index(p.loans, l)
	if at < 0 {
		return
	}
	p.loans = slices.Delete(p.loans, at, at+1)
	p.held[l.stream.Holder]--
	if p.held[l.stream.Holder] == 0 {
		delete(p.held, l.stream.Holder)
	}
}
