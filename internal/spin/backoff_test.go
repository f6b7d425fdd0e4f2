package spin

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestBackoffTriesEverMoreRarelyAndRecovers(t *testing.T) {
	var b Backoff
	var tried []int
	for i := range 4000 {
		if b.Due() {
			tried = append(tried, i)
			b.Record(false)
		}
	}
	assert.Equal(t, []int{0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 1023, 2047, 3072}, tried)
	b.left.Store(0)
	b.Record(true)
	b.Record(false)
	assert.True(t, b.Due(), "one miss after a success skips nothing")
}
