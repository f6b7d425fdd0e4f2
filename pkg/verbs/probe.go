package verbs

import (
	"bytes"
	"context"
	"crypto/rand"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

const (
	// probeTimeout is how long transfers wait for a path that is silent, if they can take another.
	probeTimeout = 2500 * time.Millisecond
	// proofTimeout bounds a proof within one NIC, which only a busy host makes slow.
	proofTimeout = 30 * time.Second
)

// probe writes a full packet of random bytes to the owner's page, and reads it back.
// If it cannot write, it reads what the page starts with.
func (q *queue) probe(ctx context.Context, patient func() bool) error {
	sent, received := q.page.Bytes[:ibv.PageSize], q.page.Bytes[ibv.PageSize:]
	write := q.readOneByte(q.remote.PageAddress, q.remote.PageKey)
	write.Size = ibv.PageSize
	read := write
	write.Write, read.Fence, read.Local = true, true, read.Local+ibv.PageSize
	requests := []ibv.Request{write, read}
	if _, _ = rand.Read(sent); q.readsOnly() { // that never fails
		fill(sent, &wire.Connection{NIC: q.remote.NIC, Endpoint: q.qp.Endpoint})
		requests = requests[1:]
	}
	start := time.Now()
	err := postAndWaitWhile(ctx, q.qp, requests, func() bool { return time.Since(start) < probeTimeout || patient() })
	if err == nil && !bytes.Equal(sent, received) {
		return cuda.ErrChanged
	}
	return err
}

func fill(page []byte, with *wire.Connection) {
	for half := with.Append(nil); len(page) > 0; {
		page = page[copy(page, half):]
	}
}

// postAndWait posts a chain on a queue pair that has no other, and waits for it.
func postAndWait(ctx context.Context, qp *ibv.QueuePair, requests ...ibv.Request) error {
	start := time.Now()
	return postAndWaitWhile(ctx, qp, requests, func() bool { return time.Since(start) < proofTimeout })
}

func postAndWaitWhile(ctx context.Context, qp *ibv.QueuePair, requests []ibv.Request, worthwhile func() bool) error {
	if err := qp.Post(requests, 0); err != nil {
		return err
	}
	// It looks twice more after giving up, since the time may have passed while this thread had
	// no core, and on EFA the first look only sends the read.
	for lastLooks := 2; lastLooks > 0 && ctx.Err() == nil; {
		if !worthwhile() {
			lastLooks--
		}
		switch done, err := qp.Await(nil, 0, 20*time.Millisecond); {
		case err != nil:
			return err
		case len(done) > 0:
			return done[0].Err
		}
	}
	return ibv.ErrNoAnswer
}
