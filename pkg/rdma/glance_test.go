package rdma

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestBackoffTriesEverMoreRarelyAndRecovers(t *testing.T) {
	var b backoff
	var tried []int
	for i := range 4000 {
		if b.due() {
			tried = append(tried, i)
			b.record(false)
		}
	}
	assert.Equal(t, []int{0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 1023, 2047, 3072}, tried)
	b.left.Store(0)
	b.record(true)
	b.record(false)
	assert.True(t, b.due(), "one miss after a success skips nothing")
}
