package simulator

import (
	"slices"
	"time"
)

const (
	burst    = 256 << 10             // a link's token bucket
	maxQueue = 20 * time.Millisecond // what a link queues beyond its burst
)

// link is one direction of a host's connection: a token bucket, whose rate its
// flows share equally. A share that a flow cannot use is not given to the others.
type link struct {
	rate    float64
	flows   []*flow
	at      time.Duration // when the fields below were right
	used    float64       // the sum of its flows' rates
	tokens  float64       // below zero, the bytes of messages that the next flow pays for
	backlog float64       // what its flows have left
	carried float64
}

func (l *link) advance(now time.Duration) {
	span := seconds(now - l.at)
	l.at = now
	l.tokens = min(l.tokens+(l.rate-l.used)*span, burst)
	l.backlog -= l.used * span
	l.carried += l.used * span
}

// queue charges for a message, and returns how many seconds it waits behind flows.
func (l *link) queue(now time.Duration, bytes float64) float64 {
	l.advance(now)
	l.tokens -= bytes
	l.carried += bytes
	backlog := max(l.backlog, 0) * l.used / l.rate // a link that is not the bottleneck holds less
	return min((backlog+bytes)/l.rate, burst/l.rate+seconds(maxQueue))
}

type host struct {
	id       uint64
	up, down link
	memory   [2]link       // the two ends of copies within the host
	delay    time.Duration // its part of a one-way trip
	hashing  time.Duration // when its hashing is next idle
}

// path returns the links between two hosts, and their delay.
func path(from, to *host) (out, in *link, delay time.Duration) {
	if from == to {
		return &from.memory[0], &from.memory[1], 10 * time.Microsecond
	}
	return &from.up, &to.down, from.delay + to.delay
}

// flow is bytes on their way. Its timer fires when the last has been sent.
type flow struct {
	timer
	links      [2]*link
	left, rate float64
	at         time.Duration
}

type network struct{ clock }

// send charges for a message, and returns how long it takes.
func (n *network) send(from, to *host, bytes int64) time.Duration {
	out, in, delay := path(from, to)
	if from == to {
		return delay
	}
	return delay + duration(max(out.queue(n.now, float64(bytes)), in.queue(n.now, float64(bytes))))
}

func (n *network) start(f *flow, from, to *host, bytes float64) {
	out, in, _ := path(from, to)
	f.links = [2]*link{out, in}
	out.advance(n.now)
	in.advance(n.now)
	atOnce := min(bytes, out.tokens, in.tokens)
	f.left, f.rate, f.at = bytes-atOnce, 0, n.now
	for _, l := range f.links {
		l.tokens -= atOnce
		l.carried += atOnce
		l.backlog += f.left
		l.flows = append(l.flows, f)
	}
	n.share(out)
	n.share(in)
}

// end takes a flow off its links, whether or not it is complete. Its timer must not be set.
func (n *network) end(f *flow) {
	f.left -= f.rate * seconds(n.now-f.at)
	for _, l := range f.links {
		l.advance(n.now)
		l.used -= f.rate
		l.backlog -= f.left
		i := slices.Index(l.flows, f)
		l.flows = slices.Delete(l.flows, i, i+1)
	}
	for _, l := range f.links {
		n.share(l)
	}
}

func (n *network) setRate(l *link, rate float64) {
	l.advance(n.now)
	l.rate = rate
	n.share(l)
}

// share gives each of a link's flows the smaller of its shares at the two ends.
func (n *network) share(l *link) {
	for _, f := range l.flows {
		rate := l.rate
		for _, end := range f.links {
			rate = min(rate, end.rate/float64(len(end.flows)))
		}
		if rate == f.rate {
			continue
		}
		for _, end := range f.links {
			end.advance(n.now)
			end.used += rate - f.rate
		}
		f.left -= f.rate * seconds(n.now-f.at)
		f.rate, f.at = rate, n.now
		n.set(&f.timer, n.now+duration(f.left/rate))
	}
}
