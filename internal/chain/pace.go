package chain

import "time"

const (
	maxBatch  = 8 << 20
	maxWindow = 64 << 20
	// cheapBatch is the size at which a batch's bytes cost a core as much as its messages do.
	cheapBatch = 256 << 10
	fastLink   = 500e6 // bytes a second

	shortestBatch = 150 * time.Microsecond
	longestBatch  = 10 * time.Millisecond
	slack         = 20 * time.Millisecond
	slackBatches  = 16
)

// Pace sizes one member's batches and window, for one pull. The zero value is ready.
type Pace struct {
	arrived     int64
	last        time.Duration // the latest arrival
	bytes, span float64       // recent bytes, and the seconds that they took
	roundTrip   time.Duration // the least seen
}

// Arrived notes that a batch is complete. The bytes are those of its blocks, even
// if patches filled them.
func (p *Pace) Arrived(now time.Duration, bytes int64) {
	if bytes <= 0 {
		return
	}
	// The first batch only starts the clock: it waited for the chain to fill.
	if p.arrived > 0 {
		memory := (50*time.Millisecond + 4*p.roundTrip).Seconds()
		gap := min(max(now-p.last, 0).Seconds(), memory)
		keep := memory / (memory + gap)
		p.bytes = p.bytes*keep + float64(bytes)
		p.span = p.span*keep + gap
	}
	p.arrived += bytes
	p.last = now
}

// RoundTrip notes how long a request took to be answered. Only the least counts,
// so leave out those that the source made wait.
func (p *Pace) RoundTrip(d time.Duration) {
	d = min(d, Silence)
	if d > 0 && (p.roundTrip == 0 || d < p.roundTrip) {
		p.roundTrip = d
	}
}

// Limits returns the most bytes for a batch, up to 8 MiB, and for all batches in
// flight, up to 64 MiB. Whatever they are, the caller allows one block to a batch
// and two batches in flight.
func (p *Pace) Limits(now time.Duration, total, blockSize int64, members int, patches bool) (batch, window int64) {
	rate := 0.0
	if p.span > 0 {
		rate = p.bytes / p.span
	}
	// Every member delays the chain by a few batches' time, so a batch is a small share
	// of the whole. It still lasts long enough to be worth its messages.
	share := float64(total)
	if members > 1 {
		share /= 128 * float64(members)
	}
	share = max(share, min(4*share, cheapBatch))
	// An early rate may be a burst, so batches grow slowly. A lone member on a fast link cannot afford that.
	proven := float64(p.arrived) / 8
	if members == 1 && float64(p.arrived) > fastLink*now.Seconds() {
		proven = float64(p.arrived)
	}
	b := min(max(share, rate*shortestBatch.Seconds()), rate*longestBatch.Seconds(), proven)
	b = max(b, float64(blockSize), 1)
	if patches {
		b *= 8
	}
	b = min(b, maxBatch)
	// Beyond the round trips, the window covers hashing and queues. It starts slowly.
	w := rate*4*p.roundTrip.Seconds() + min(rate*slack.Seconds(), slackBatches*b)
	w = min(w, float64(p.arrived))
	return int64(b), int64(min(max(w, 2*b), maxWindow))
}
