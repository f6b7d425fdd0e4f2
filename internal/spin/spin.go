// Package spin waits awake for a moment, since waking a sleeping core can cost
// more than a round trip does.
package spin

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A thread that yields to a busy one loses a whole time slice, where one that
// slept would be woken at once. So after a slow yield, nobody spins for a while.
const (
	slowYield = 2000 * time.Microsecond
	restTime  = 100 * time.Millisecond
)

var (
	epoch     = time.Now()
	restUntil atomic.Int64
)

// Until asks ready until it is true, for about limit at most, and returns its
// last answer. In between it yields its core, which the peer may be waiting for.
func Until(limit time.Duration, ready func() bool) bool {
	if ready() {
		return true
	}
	now := time.Since(epoch)
	for end := now + limit; now < end && int64(now) >= restUntil.Load(); {
		before := now
		Yield()
		if now = time.Since(epoch); now-before > slowYield {
			restUntil.Store(int64(now + restTime))
		}
		if ready() {
			return true
		}
	}
	return false
}

// Yield offers this core to any thread that is waiting for it.
func Yield() { _, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
