package replica

import (
	"context"
	"log/slog"

	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/wire"
)

// Hashes cost the owner a pass over the bytes, and only those who take from a replica need them.
// So a replica reads plainly until its first taker comes, and then asks for the hashes that it lacks.
//
// By then it may have left the gates. But a taker is inside them, and so keeps the snapshots as they are.
// Once a snapshot is overwritten its hashes are wrong, and no pull of that round can succeed in any case.

// maxHashers is how many requests for hashes an offer has open.
const maxHashers = 8

// hasTakers takes a nil offer, which has none.
func (o *offer) hasTakers() bool { return o != nil && o.taken.Load() }

func (o *offer) noteTaker() {
	if !o.taken.Swap(true) {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.startHashers()
	}
}

// startHashers is called with mu held.
func (o *offer) startHashers() {
	for ; o.hasTakers() && len(o.unhashed) > 0 && o.hashers < maxHashers; o.hashers++ {
		indexes := o.nextUnhashed()
		panics.Go(func() { o.hash(indexes) })
	}
}

// nextUnhashed removes as many as fit in a request to one rank.
func (o *offer) nextUnhashed() (indexes []int) {
	rank, size := o.plan.blocks[o.unhashed[0]].rank, int64(0)
	for ; len(o.unhashed) > 0 && len(indexes) < wire.MaxBlocks; o.unhashed = o.unhashed[1:] {
		b := &o.plan.blocks[o.unhashed[0]]
		if size += b.size(); b.rank != rank || size > wire.MaxBlockBytes {
			break
		}
		indexes = append(indexes, o.unhashed[0])
	}
	return indexes
}

// hash makes some blocks ready. If it cannot, it ends the offer, and so the takers go elsewhere.
func (o *offer) hash(indexes []int) {
	answers, err := o.askForHashes(indexes)
	if err != nil {
		o.host.Log(slog.LevelInfo, "a replica stops serving others, for lack of its owner's hashes: %v", err)
		o.end()
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.hashers--; o.ended {
		return
	}
	for i, index := range indexes {
		o.blocks[index].ready, o.blocks[index].hash = true, answers[i].Hash
	}
	o.startHashers()
	o.wake()
}

func (o *offer) askForHashes(indexes []int) (_ []wire.Block, err error) {
	defer panics.Catch(&err)
	r, request := &o.ranks[o.plan.blocks[indexes[0]].rank], wire.Prepare{Hash: true}
	for _, index := range indexes {
		request.Blocks = append(request.Blocks, o.plan.blocks[index].owned(r.snapshot))
	}
	ctx, stop := context.WithTimeout(context.Background(), peerPatience)
	defer stop()
	body, err := call(ctx, o.host.Blocks(r.owner), wire.PrepareMethod, request.Append(nil))
	if err != nil {
		return nil, err
	}
	reply, err := parseAnswer(body)
	if err != nil {
		return nil, err
	}
	return reply.All, reply.checkCount(len(indexes))
}
