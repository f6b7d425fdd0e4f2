package simulator

import (
	"cmp"
	"slices"
	"time"
)

// streams is how many batches flow to a replica at once.
const streams = 2

// stage is what a batch is waiting for.
type stage int

const (
	asking  stage = iota // its request to reach the source
	waiting              // the source to have its blocks
	reading              // the reply to come back, and the read to reach the source
	queued               // a stream to be free
	flowing              // its bytes
	hashing
	refused // word that the source is dead
	checked
)

// batch is a run of blocks on its way to a replica.
type batch struct {
	flow
	replica    *replica
	source     *replica // nil for the owner
	first, end int
	stage      stage
	asked      time.Duration
	waited     bool
}

func (b *batch) bytes() int64 { return b.replica.offset(b.end) - b.replica.offset(b.first) }

func (b *batch) from() *host {
	if b.source == nil {
		return b.replica.owner.host
	}
	return b.source.host
}

func (r *replica) ask(source *replica, first, end int) *batch {
	var b *batch
	if n := len(r.spare) - 1; n >= 0 {
		b, r.spare = r.spare[n], r.spare[:n]
	} else {
		b = new(batch)
		b.fire = b.step
	}
	*b = batch{flow: b.flow, replica: r, source: source, first: first, end: end, asked: r.now}
	b.next(asking, r.now+r.send(r.host, b.from(), messageBytes))
	return b
}

func (b *batch) next(stage stage, at time.Duration) {
	b.stage = stage
	b.replica.set(&b.timer, at)
}

func (b *batch) step() {
	r, actor := b.replica, b.replica
	if b.stage < queued {
		actor = b.source
	}
	// What is in the kernel's buffers flows even if its process is frozen.
	if actor != nil && actor.frozenUntil > r.now && !actor.dead && b.stage != flowing {
		b.next(b.stage, actor.frozenUntil)
		return
	}
	switch b.stage {
	case asking:
		b.serve()
	case waiting:
		b.reply()
	case reading:
		b.enqueue()
	case flowing:
		b.halt()
		_, _, delay := path(b.from(), r.host)
		b.next(hashing, r.hash(r.host, r.now+delay, b.bytes()))
		r.pump()
	case hashing:
		b.stage, r.heard = checked, r.now
		r.advance()
	case refused:
		r.fail(b.source)
	}
}

func (b *batch) serve() {
	switch source := b.source; {
	case source == nil:
		b.next(waiting, b.replica.hashOnce(b))
	case source.dead:
		b.refuse()
	case source.done >= b.end:
		b.reply()
	default:
		b.stage, b.waited = waiting, true
		source.waiting = append(source.waiting, request{b.end, b})
	}
}

// reply sends the hashes. Patches go with them; otherwise the replica then reads.
func (b *batch) reply() {
	r := b.replica
	replied := r.now + r.send(b.from(), r.host, messageBytes+hashBytes*int64(b.end-b.first))
	r.heard, r.starved = r.now, b.waited
	if !b.waited {
		r.pace.RoundTrip(replied - b.asked)
	}
	if r.Patches > 0 {
		b.enqueue()
		return
	}
	read := replied + r.send(r.host, b.from(), messageBytes)
	if b.source == nil {
		read += r.request(false) - r.now
	}
	b.next(reading, read)
}

// request is a batch that waits at its source.
type request struct {
	end   int
	batch *batch
}

// enqueue starts the batch's bytes as soon as a stream is free.
func (b *batch) enqueue() {
	r := b.replica
	b.stage = queued
	r.queued = append(r.queued, b)
	r.pump()
}

func (r *replica) pump() {
	if len(r.queued) == 0 || r.flowing == streams {
		return
	}
	b := r.queued[0]
	r.queued = slices.Delete(r.queued, 0, 1)
	bytes := float64(b.bytes()) * cmp.Or(r.Patches, 1)
	if b.source != nil {
		b.source.sent += int64(bytes)
	}
	b.stage = flowing
	r.flowing++
	r.start(&b.flow, b.from(), r.host, bytes)
}

func (b *batch) refuse() {
	b.halt()
	r := b.replica
	b.next(refused, r.now+r.send(b.from(), r.host, messageBytes))
}

// halt takes the batch out of whatever it waits for.
func (b *batch) halt() {
	r := b.replica
	r.stop(&b.timer)
	switch {
	case b.stage == waiting && b.source != nil:
		b.source.waiting = slices.DeleteFunc(b.source.waiting, func(q request) bool { return q.batch == b })
	case b.stage == queued:
		r.queued = slices.DeleteFunc(r.queued, func(other *batch) bool { return other == b })
	case b.stage == flowing:
		r.end(&b.flow)
		r.flowing--
	}
}

func (b *batch) release() {
	b.halt()
	b.replica.spare = append(b.replica.spare, b)
}
