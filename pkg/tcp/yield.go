package tcp

import (
	"sync/atomic"
	"time"

	"monarch_rdma/internal/spin"
)

// With bulk frames on every core, a small frame would wait whole time slices for a core.
// So for yieldTime after a small frame, bulk frames are cut short, and their threads yield
// after each.
const (
	yieldTime     = 20 * time.Millisecond
	yieldingChunk = 1 << 20
)

var (
	loaded     = time.Now()
	yieldUntil atomic.Int64
)

func noteSmallFrame() { yieldUntil.Store(int64(time.Since(loaded) + yieldTime)) }

func yielding() bool { return int64(time.Since(loaded)) < yieldUntil.Load() }

func afterFrame(size uint64) {
	if size > smallSize && yielding() {
		spin.Yield()
	}
}
