package tcp

import (
	"sync/atomic"
	"time"

	"monarch_rdma/internal/spin"
)

// With bulk frames on every core, the threads of a small one would wait out whole
// time slices. So for a spell after a small frame, bulk frames are short, and
// their threads yield after each.
const (
	courtesySpell  = 20 * time.Millisecond
	courteousChunk = 1 << 20
)

var (
	loaded        = time.Now()
	courteousTill atomic.Int64
)

func noteSmallFrame() { courteousTill.Store(int64(time.Since(loaded) + courtesySpell)) }

func courteous() bool { return int64(time.Since(loaded)) < courteousTill.Load() }

func afterFrame(size uint64) {
	if size > smallSize && courteous() {
		spin.Yield()
	}
}
