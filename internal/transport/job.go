package transport

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"monarch_rdma/internal/wire"
)

// Op moves Remote.Size bytes between a remote range and Local, which is as long.
type Op struct {
	Remote  wire.Range
	Local   []byte
	Backing *Backing // the allocation that Local lies in, if that is known
	Index   int      // its place in the user's action
}

// After returns what is left of the operation after its first bytes.
func (op Op) After(moved uint64) Op {
	op.Remote.Offset, op.Remote.Size, op.Local = op.Remote.Offset+moved, op.Remote.Size-moved, op.Local[moved:]
	return op
}

// Piece is a part of an operation, small enough to move in one go.
type Piece struct {
	Op         *Op
	At         int // the operation's place in its job
	Skip, Size uint64
	Err        error // set by the transport if the piece failed
}

// Remote returns the piece's remote range.
func (p *Piece) Remote() wire.Range {
	r := p.Op.Remote
	r.Offset, r.Size = r.Offset+p.Skip, p.Size
	return r
}

// Local returns the piece's local memory.
func (p *Piece) Local() []byte { return p.Op.Local[p.Skip:][:p.Size] }

// Failure is how an operation ended badly.
type Failure struct {
	Err   error
	Moved uint64 // how many of its first bytes are known to have arrived
}

// An Observer hears of a job's end, after which nothing touches its local
// memory. It is called with no lock of the job's or the transport's held.
type Observer interface {
	JobEnded(failures map[*Op]Failure)
	// Root is for a route that moves the job by transfers of its own, which then count as steps of the job's.
	Root() context.Context
}

// Job is operations of one kind on one owner. A transport cuts it into pieces
// and settles each; it ends when none is left.
type Job struct {
	Kind     wire.Kind
	Offers   wire.Routes // by the operations' buffers
	ended    atomic.Bool
	Ops      []Op   // at least one; shared, and never written
	Size     uint64 // bytes in all
	Retries  int    // how often these operations have met ErrAgain
	Rider    *Rider // or nil
	Observer Observer
	Carrier  any // for the transport's own use
	// Progress, if not nil, goes up by the size of each piece that arrives.
	Progress *atomic.Int64

	mu       sync.Mutex
	next     int    // the first operation that is not wholly cut
	skip     uint64 // how much of it is
	taken    uint64 // bytes cut in all
	arrived  uint64 // bytes settled without an error
	open     int    // cuts not yet settled
	cause    error
	failures map[*Op]Failure
	onEnd    func()

	// The job's place in a Queue, guarded by that queue's lock.
	before, after *Job
}

// Cut appends the next pieces, up to a size and a count, and reports whether
// more are left. Unless there were none, they have to be passed to Settle.
func (j *Job) Cut(pieces []Piece, size uint64, count int) (_ []Piece, more bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.next < len(j.Ops) {
		j.open++
	}
	for ; j.next < len(j.Ops) && size > 0 && count > 0; count-- {
		op := &j.Ops[j.next]
		piece := Piece{Op: op, At: j.next, Skip: j.skip, Size: min(op.Remote.Size-j.skip, size)}
		pieces, size, j.taken = append(pieces, piece), size-piece.Size, j.taken+piece.Size
		if j.skip += piece.Size; j.skip == op.Remote.Size {
			j.next, j.skip = j.next+1, 0
		}
	}
	return pieces, j.next < len(j.Ops)
}

// Next returns the index of the first operation that is not wholly cut.
func (j *Job) Next() int {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.next
}

// Uncut returns how many bytes have yet to be cut, at most.
func (j *Job) Uncut() uint64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.Size - j.taken
}

// Settle records the outcome of one Cut, whose memory is no longer in use.
// What is left of an operation that failed is not cut.
func (j *Job) Settle(pieces []Piece) {
	var arrived uint64
	j.mu.Lock()
	for i := range pieces {
		p := &pieces[i]
		if p.Err != nil {
			j.fail(p.Op, p.Skip, p.Err)
			if j.next < len(j.Ops) && p.Op == &j.Ops[j.next] {
				j.next, j.skip = j.next+1, 0
			}
			continue
		}
		arrived += p.Size
	}
	j.arrived += arrived
	if j.Progress != nil {
		j.Progress.Add(int64(arrived))
	}
	j.open--
	j.unlockAndEnd()
}

// Arrived returns how much a job that has ended added to its Progress.
func (j *Job) Arrived() uint64 { return j.arrived }

// Hold keeps the job from ending until a Settle of no pieces. It fails if the
// job has ended.
func (j *Job) Hold() bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	if !j.Ended() {
		j.open++
	}
	return !j.Ended()
}

// OnEnd has the transport's f called just before the observer. It fails if the
// job has ended.
func (j *Job) OnEnd(f func()) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.onEnd = f
	return !j.Ended()
}

// Abort fails whatever has not been cut. The first cause stands.
func (j *Job) Abort(cause error) {
	j.mu.Lock()
	if j.cause == nil {
		j.cause = cause
	}
	for ; j.next < len(j.Ops); j.next, j.skip = j.next+1, 0 {
		j.fail(&j.Ops[j.next], j.skip, cause)
	}
	j.unlockAndEnd()
}

// Cause returns why the job was aborted, or nil.
func (j *Job) Cause() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.cause
}

// Ended reports whether every operation has ended.
func (j *Job) Ended() bool { return j.ended.Load() }

func (j *Job) fail(op *Op, at uint64, err error) {
	if j.failures == nil {
		j.failures = map[*Op]Failure{}
	}
	if earlier, ok := j.failures[op]; ok {
		if at = min(at, earlier.Moved); !errors.Is(earlier.Err, ErrAgain) {
			err = earlier.Err
		}
	}
	j.failures[op] = Failure{err, at}
}

func (j *Job) unlockAndEnd() {
	last := j.open == 0 && j.next == len(j.Ops) && !j.ended.Swap(true)
	onEnd := j.onEnd
	j.mu.Unlock()
	if last {
		if onEnd != nil {
			onEnd()
		}
		j.Observer.JobEnded(j.failures)
	}
}

// FailAll gives err to each piece that has no error yet.
func FailAll(pieces []Piece, err error) {
	for i := range pieces {
		if pieces[i].Err == nil {
			pieces[i].Err = err
		}
	}
}
