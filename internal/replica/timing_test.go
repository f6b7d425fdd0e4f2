package replica

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestTimingSettlesOnTheQuickerWay(t *testing.T) {
	const size, ms = 256 << 20, time.Millisecond
	for name, c := range map[string]struct {
		first, plain, patched time.Duration
		want                  string // for each fill after the first: patched or read
	}{
		"a slow link":                    {10_000 * ms, 10_000 * ms, 5000 * ms, "pppppp"},
		"patches are far quicker":        {200 * ms, 200 * ms, 50 * ms, "pppppp"},
		"patches are a little quicker":   {120 * ms, 70 * ms, 60 * ms, "prpppp"},
		"only the first read was slower": {120 * ms, 50 * ms, 60 * ms, "prrrrr"},
		"a fast route":                   {25 * ms, 25 * ms, 60 * ms, "rrrrrr"},
	} {
		var history timing
		history.note(c.first, false)
		got := ""
		for range c.want {
			if history.wantsPatches(size) {
				history.note(c.patched, true)
				got += "p"
			} else {
				history.note(c.plain, false)
				got += "r"
			}
		}
		assert.Equal(t, c.want, got, name)
	}
}
