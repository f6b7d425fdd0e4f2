package elements

import (
	"context"
	"sync"
	"sync/atomic"

	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
)

const (
	// pieceSize is how much a goroutine copies before it looks at the context again.
	pieceSize = 4 << 20
	// jobCost is about how many bytes could be copied in the time that it takes to start a job.
	jobCost = 4 << 10
	// longSize is more than the caches would keep for the next reader.
	longSize = 16 << 20
)

// CopyAll does jobs whose destinations do not overlap, on all cores. After a failure, or
// when ctx ends, each core only finishes its piece. Nothing touches the memory once it has returned.
func CopyAll(ctx context.Context, jobs []Job) error {
	pieces, size, err := cut(jobs)
	if err != nil {
		return err
	}
	var taken atomic.Int64
	var failure atomic.Pointer[error]
	work := func() {
		b := batch{long: size >= longSize}
		for failure.Load() == nil {
			i := taken.Add(1) - 1
			if i >= int64(len(pieces)) {
				return
			}
			var err error
			if ctx.Err() != nil {
				err = context.Cause(ctx)
			} else {
				err = b.copy(pieces[i])
			}
			if err != nil {
				failure.CompareAndSwap(nil, &err)
			}
		}
	}
	var others sync.WaitGroup
	for range min(transport.Cores, len(pieces)) - 1 {
		others.Add(1)
		panics.Go(func() {
			defer others.Done()
			work()
		})
	}
	work()
	others.Wait()
	if err := failure.Load(); err != nil {
		return *err
	}
	return nil
}

// cut splits long jobs and groups short ones, and returns the size of them all.
func cut(jobs []Job) (pieces [][]Job, total int64, err error) {
	first, cost := 0, int64(0) // of the group that is open
	endGroup := func(end int) {
		if first < end {
			pieces = append(pieces, jobs[first:end])
		}
		first, cost = end, 0
	}
	for i := range jobs {
		if err := jobs[i].check(); err != nil {
			return nil, 0, err
		}
		size := jobs[i].size()
		total += size
		if cost+size > pieceSize {
			endGroup(i)
		}
		if size <= pieceSize {
			cost += size + jobCost
			continue
		}
		for piece := range jobs[i].pieces(pieceSize) {
			pieces = append(pieces, []Job{*piece})
		}
		first = i + 1
	}
	endGroup(len(jobs))
	return pieces, total, nil
}

func (b *batch) copy(jobs []Job) (err error) {
	defer panics.Catch(&err)
	for i := range jobs {
		if err := b.add(&jobs[i]); err != nil {
			return err
		}
	}
	return b.flush()
}
