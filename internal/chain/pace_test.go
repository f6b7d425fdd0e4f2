package chain

import (
	"math"
	"testing"
	"time"
)

// feed delivers a pull's first bytes at a steady rate, in the batches that p asks for.
func feed(p *Pace, bytes, total int64, rate float64, members int) (batch, window int64) {
	var now time.Duration
	for {
		batch, window = p.Limits(now, total, BlockSize(total), members, false)
		if p.arrived >= bytes {
			return batch, window
		}
		now += time.Duration(float64(batch) / rate * 1e9)
		p.Arrived(now, batch)
	}
}

func TestPaceSoonReachesItsLimitsOnAFastLink(t *testing.T) {
	if batch, window := feed(new(Pace), 80<<20, 140e9, 50e9, 1000); batch < 7<<20 || window != maxWindow {
		t.Fatalf("batch %d, window %d", batch, window)
	}
}

func TestLoneMemberOnAFastLinkReachesFullBatchesSooner(t *testing.T) {
	lone, _ := feed(new(Pace), 8<<20, 140e9, 50e9, 1)
	chained, _ := feed(new(Pace), 8<<20, 140e9, 50e9, 2)
	if lone != maxBatch || chained > maxBatch/4 {
		t.Fatalf("batches of %d alone, and %d in a chain", lone, chained)
	}
}

func TestPaceKeepsLittleInFlightUnlessTheTripIsLong(t *testing.T) {
	var p Pace
	if batch, window := feed(&p, 20e6, 50e6, 25e6, 8); batch > cheapBatch || window > 512<<10 {
		t.Fatalf("batch %d, window %d", batch, window)
	}
	p.RoundTrip(50 * time.Millisecond)
	if _, window := p.Limits(0, 50e6, 64<<10, 8, false); window < 25e6*0.2 {
		t.Fatalf("window %d", window)
	}
}

func TestPaceStaysWithinItsLimitsOnAnyValues(t *testing.T) {
	var p Pace
	extremes := []int64{0, 1, -1, 1 << 40, math.MaxInt64, math.MinInt64}
	for _, a := range extremes {
		for _, b := range extremes {
			p.Arrived(time.Duration(a), b)
			p.RoundTrip(time.Duration(b))
			batch, window := p.Limits(0, a, b, int(b), a > b)
			if batch < 1 || batch > maxBatch || window < batch || window > maxWindow {
				t.Fatalf("after %d and %d: batch %d, window %d", a, b, batch, window)
			}
		}
	}
}
