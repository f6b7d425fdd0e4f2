package region

import (
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
)

// holder is an exporter whose one holder has every region for as long as it is frozen.
type holder struct {
	frozen   atomic.Bool
	searches atomic.Int64
}

func (*holder) Publish(*Region) error { return nil }

func (h *holder) Revoke(batch []*Revocation) {
	h.searches.Add(1)
	for _, r := range batch {
		if h.frozen.Load() {
			r.HeldBy(4711)
		}
	}
}

func exposeMany(t *testing.T, onRelease func(wire.BufferID)) (*Table, *holder, []*Region) {
	table, h := NewTable(), new(holder)
	table.Export(h)
	for range 1000 {
		_, err := table.Expose(make([]byte, 1), nil, 0, 0, onRelease)
		require.NoError(t, err)
	}
	return table, h, table.Live()
}

func TestBatchOfDropsSearchesTheHoldersOnce(t *testing.T) {
	table, h, regions := exposeMany(t, nil)
	table.DropAll(regions)
	assert.EqualValues(t, 1, h.searches.Load())
	assert.Zero(t, table.Count())
}

func TestDropsThatAreHeldUpShareOneGoroutine(t *testing.T) {
	var released atomic.Int64
	table, h, regions := exposeMany(t, func(wire.BufferID) { released.Add(1) })
	h.frozen.Store(true)
	before := runtime.NumGoroutine()
	for _, r := range regions {
		table.Drop(r)
	}
	assert.LessOrEqual(t, runtime.NumGoroutine(), before+1)
	assert.Equal(t, []int{4711}, table.Holders(regions[0]))
	heard := make(chan struct{})
	table.AfterRelease(regions[0], func() { close(heard) })
	assert.True(t, table.AfterRelease(regions[0], func() { t.Error("called after its cancel") })())
	assert.Zero(t, released.Load())

	h.frozen.Store(false)
	for _, r := range regions {
		<-r.Released()
	}
	<-heard
	assert.EqualValues(t, len(regions), released.Load())
}
