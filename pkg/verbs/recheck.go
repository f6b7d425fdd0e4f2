package verbs

import (
	"context"
	"errors"
	"math"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/panics"
)

// The pause between rechecks doubles from the one to the other.
const shortestPause, longestPause = time.Second, time.Minute

func longer(pause time.Duration) time.Duration { return min(max(2*pause, shortestPause), longestPause) }

// recheck looks in the background for rails that a dial did not get. Only transfers set it
// off, so nothing polls at rest; and none of them waits for a path that is still dead.
type recheck struct {
	dialer *dialer
	conn   *conn // nil if the dial got none
	began  time.Time
	due    atomic.Int64 // nanoseconds after that; never, while it looks
	pause  time.Duration
	found  atomic.Bool
}

func (d *dialer) newRecheck(c *conn, pause time.Duration) *recheck {
	r := &recheck{dialer: d, conn: c, began: time.Now(), pause: pause}
	r.due.Store(int64(pause))
	return r
}

// mended reports whether a new dial would get more, and starts a look if one is due.
func (r *recheck) mended() bool {
	if due := r.due.Load(); int64(time.Since(r.began)) > due && r.due.CompareAndSwap(due, math.MaxInt64) {
		panics.Go(func() {
			if r.look() {
				r.found.Store(true)
				return
			}
			r.pause = longer(r.pause)
			r.due.Store(int64(time.Since(r.began) + r.pause))
		})
	}
	return r.found.Load()
}

// look probes the missing pairs for as long as their devices try. It does so over a stream
// of its own, with which the owner's queue pairs end.
func (r *recheck) look() bool {
	d := r.dialer
	options := d.host.options()
	ctx, cancel := context.WithTimeout(d.host.open, options.InitTimeout)
	defer cancel()
	local, _ := d.host.usable(options, cuda.Opened(d.gpus.Local))
	var inUse []pair
	missing := func(c *conn) []pair {
		pairs, limit, _ := d.list(ctx, c, local) // none, after an error
		picked, _ := pick(improvements(pairs, inUse, limit), limit)
		return picked
	}
	if r.conn != nil {
		if inUse = r.conn.pairs(); len(missing(r.conn)) == 0 {
			return false
		}
	}
	trial, err := d.open(ctx, options)
	if err != nil {
		return false
	}
	defer trial.Close()
	pairs := missing(trial)
	for i, err := range trial.connectRails(ctx, pairs, 1, func(pair, bool) bool { return true }) {
		d.history.rechecked(pairs[i], err)
	}
	return len(trial.rails) > 0
}

// noRails is the error of a dial whose pairs have all failed.
type noRails struct {
	error
	recheck *recheck
}

func (e *noRails) Unwrap() error { return e.error }

// Mended reports whether a dial that ended with this error would now succeed. It never waits.
func Mended(err error) bool {
	failed, ok := errors.AsType[*noRails](err)
	return ok && failed.recheck.mended()
}
