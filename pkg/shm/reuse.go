package shm

import (
	"encoding/binary"
	"io"
	"sync"

	"monarch_rdma/internal/huge"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/wire"
)

// A long buffer that is used again and again is worth moving to huge pages. Only its owner can
// do that, and only its holders see the use. So the owner's directory asks them for a hint.

// reusedAfter is how many times its size a holder moves before it gives the hint.
const reusedAfter = 3

// uses is a holder's count of the bytes moved, for each buffer whose entry asks for a hint.
type uses struct {
	mu     sync.Mutex
	bySlot map[uint32]use // so it never outgrows the owner's table
}

type use struct {
	id    wire.BufferID
	bytes uint64
}

// note counts a piece that is under lease. A hint that the socket has no room for is given again later.
func (u *uses) note(piece *leased, stream *link.Stream) {
	u.mu.Lock()
	defer u.mu.Unlock()
	id := piece.Op.Remote.ID
	now := use{id, piece.Size}
	if before := u.bySlot[id.Slot()]; before.id == id {
		now.bytes += before.bytes
	}
	if now.bytes >= reusedAfter*piece.entry.size {
		var hint sock.Vector
		hint.Add(binary.LittleEndian.AppendUint64(nil, uint64(id)))
		stream.TrySend(&hint)
		now.bytes = 0
	}
	if u.bySlot == nil {
		u.bySlot = map[uint32]use{}
	}
	u.bySlot[id.Slot()] = now
}

// collapser is an owner's side of that. It moves one buffer at a time, in the background.
type collapser struct {
	allowed func() bool

	mu    sync.Mutex
	long  map[wire.BufferID]longBuffer // those that are live
	queue []wire.BufferID              // the first is being moved
}

type longBuffer struct {
	data  []byte
	entry *entry
}

// add comes before the entry gets its id.
func (c *collapser) add(r *region.Region, e *entry) {
	if !huge.Fits(r.Data) || !c.allowed() {
		e.wantsHint.Store(0)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.long[r.ID] = longBuffer{r.Data, e}
	e.wantsHint.Store(1)
}

func (c *collapser) remove(batch []*region.Revocation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range batch {
		delete(c.long, r.ID)
	}
}

// listen takes a holder's hints until its stream can be read no more.
func (c *collapser) listen(stream *link.Stream) {
	for hint := make([]byte, 8); ; {
		if _, err := io.ReadFull(stream, hint); err != nil {
			return
		}
		c.enqueue(wire.BufferID(binary.LittleEndian.Uint64(hint)))
	}
}

func (c *collapser) enqueue(id wire.BufferID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if b, ok := c.long[id]; ok && b.entry.wantsHint.Swap(0) != 0 {
		if c.queue = append(c.queue, id); len(c.queue) == 1 {
			panics.Go(c.work)
		}
	}
}

// work takes no lease, so it holds up no drop. A collapse does no harm to memory that has just been freed.
func (c *collapser) work() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for ; len(c.queue) > 0; c.queue = c.queue[1:] {
		c.collapse(c.queue[0])
	}
}

// collapse is called with mu held, and releases that meanwhile.
func (c *collapser) collapse(id wire.BufferID) {
	data := c.long[id].data
	c.mu.Unlock()
	defer c.mu.Lock()
	huge.Collapse(data, huge.Private, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		_, live := c.long[id]
		return live && c.allowed()
	})
}
