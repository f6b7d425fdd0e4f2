package elements

import (
	"cmp"
	"sync"
	"unsafe"

	"monarch_rdma/internal/cast"
	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/stage"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/uncached"
	"monarch_rdma/internal/usermem"
	"monarch_rdma/internal/wire"
)

// batch does jobs in one goroutine. Those that a GPU can do alone are kept until
// flush, so that they cost one wait between them.
type batch struct {
	long bool // the destinations are too much to stay in the cache
	gpu  *cuda.Device
	kept []flatCopy

	readable, writable lastPage
}

type flatCopy struct{ dst, src []byte }

// A cast packs strided elements into scratch memory, which has to stay in a core's own cache.
const scratchSize = 256 << 10

var scratches = sync.Pool{New: func() any { return new([scratchSize]byte) }}

func (b *batch) add(j *Job) error {
	if j.size() == 0 {
		return nil
	}
	if done, err := b.addFlat(j); done {
		return err
	}
	size, indirect := int64(wire.StageSize), throughStage
	if j.To.GPU == nil && j.From.GPU == nil {
		if !j.casts() {
			return b.touch(j.To.span(j.Shape), j.From.span(j.Shape), func() {
				stride.Copy(j.Shape, j.To.ItemSize, j.To.Memory, j.To.layout(), j.From.Memory, j.From.layout())
			})
		}
		size, indirect = scratchSize, throughScratch
	}
	for piece := range j.pieces(size) {
		done, err := b.addFlat(piece)
		if !done {
			err = indirect(piece)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// addFlat takes a job if both its sides are contiguous, and nothing is needed between them.
func (b *batch) addFlat(j *Job) (done bool, err error) {
	dst, flatTo := j.To.flat(j.Shape)
	src, flatFrom := j.From.flat(j.Shape)
	gpu := cmp.Or(j.To.GPU, j.From.GPU)
	switch {
	case !flatTo || !flatFrom:
		return false, nil
	case gpu == nil:
		usermem.Populate(dst)
		return true, b.touch(dst, src, func() {
			if j.casts() {
				cast.Slice(dst, j.To.Type, src, j.From.Type)
			} else {
				uncached.Copy(dst, src, b.long)
			}
		})
	case j.casts() || j.From.GPU != nil && j.From.GPU != gpu:
		return false, nil
	case j.To.GPU == nil && !b.writable.usable(dst, true), j.From.GPU == nil && !b.readable.usable(src, false):
		return true, transport.ErrLocalMemory
	}
	if gpu != b.gpu {
		err = b.flush()
	}
	b.gpu, b.kept = gpu, append(b.kept, flatCopy{dst, src})
	return true, err
}

func (b *batch) flush() error {
	kept := b.kept
	if len(kept) == 0 {
		return nil
	}
	b.kept = kept[:0]
	return b.gpu.Batch(func(q *cuda.Queue) {
		for _, c := range kept {
			q.Copy(c.dst, c.src)
		}
	})
}

// touch runs f, which writes to dst and reads src.
func (b *batch) touch(dst, src []byte, f func()) error {
	if !b.readable.usable(src, false) || !b.writable.usable(dst, true) || usermem.TouchUsable(f) != nil {
		return transport.ErrLocalMemory
	}
	return nil
}

// lastPage is the page that was last found usable. Tiny tensors share pages, and
// asking the kernel costs more than copying one.
type lastPage uintptr

const pageSize = 4096

func (p *lastPage) usable(memory []byte, write bool) bool {
	start := uintptr(unsafe.Pointer(&memory[0]))
	first, last := lastPage(start/pageSize), lastPage((start+uintptr(len(memory))-1)/pageSize)
	if *p != 0 && first == *p && last == *p {
		return true
	}
	ok := usermem.Usable(memory, write)
	if ok {
		*p = last
	}
	return ok
}

// throughStage moves one side that is on a GPU to or from a stage, and does the rest of the job there.
func throughStage(j *Job) error {
	rest := *j
	side, staged, move := &j.From, &rest.From, stage.Gather
	if side.GPU == nil {
		side, staged, move = &j.To, &rest.To, stage.Scatter
	}
	return move(side.GPU, side.Memory, j.Shape, side.ItemSize, side.layout(), func(dense []byte) error {
		*staged = Dense(dense, j.Shape, side.ItemSize, side.Type)
		return rest.Copy()
	})
}

// throughScratch makes two jobs of a cast on the host, of which one only packs or unpacks a strided side.
func throughScratch(j *Job) error {
	scratch := scratches.Get().(*[scratchSize]byte)
	defer scratches.Put(scratch)
	strided := &j.From
	if _, flat := strided.flat(j.Shape); flat {
		strided = &j.To
	}
	between := Dense(scratch[:], j.Shape, strided.ItemSize, strided.Type)
	if err := (&Job{j.Shape, between, j.From}).Copy(); err != nil {
		return err
	}
	return (&Job{j.Shape, j.To, between}).Copy()
}
