package verbs

import (
	"cmp"
	"context"
	"fmt"
	"math"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

// rail is a pair of NICs, with the queue pairs between them and the keys that those share.
type rail struct {
	pair
	conn   *conn
	nic    *nic
	queues []*queue
	lacks  error // why it has fewer than it should

	// Guarded by conn.mu.
	grants  map[grantID]grant
	granted uint64 // the bytes that they cover
}

// queueRate is the most Gb/s that one queue pair is counted on for. UCX puts its READ at 304 on
// a 400 Gb/s port, and 280 on 800.
const queueRate = 200

// queuesFor returns how many queue pairs fill a port. Each keeps to one link of a bond. On EFA
// one is enough, since it sprays its packets, and they are scarce.
func (n *nic) queuesFor(port *ibv.Port, o *Options) int {
	if port.Link == wire.EFA {
		return cmp.Or(o.QueuePairs, 1)
	}
	byRate := int(math.Ceil(max(port.Rate, sysfs.Rate(n.Port)) / queueRate))
	return cmp.Or(o.QueuePairs, o.ConnectedQueuePairs, min(max(byRate, 1)*sysfs.Links(n.Port, int(port.GIDIndex)), 8))
}

// connectRail connects and proves up to most queue pairs. One is enough for it to succeed.
func (c *conn) connectRail(ctx context.Context, p pair, most int, patient func() bool) (*rail, error) {
	r := &rail{pair: p, conn: c, nic: c.host.nics[p.local.Index], grants: map[grantID]grant{}}
	port, err := r.nic.port(c.options)
	if err == nil {
		_, err = r.nic.registerFuncFor(c.gpu)
	}
	if err != nil {
		return nil, err
	}
	// One after another, since a device gives a bond's links to its queue pairs in turn.
	for range min(r.nic.queuesFor(&port, c.options), most) {
		q, err := r.connectQueue(ctx, port, patient)
		if r.lacks = err; err != nil {
			break
		}
		r.queues = append(r.queues, q)
	}
	if len(r.queues) == 0 {
		return nil, r.lacks
	}
	return r, nil
}

func (r *rail) connectQueue(ctx context.Context, port ibv.Port, patient func() bool) (_ *queue, err error) {
	q, device := &queue{conn: r.conn}, r.nic.device
	if q.qp, err = r.nic.newQueuePair(func() (*ibv.QueuePair, error) { return device.NewInitiator(port, queueDepth) }); err != nil {
		return nil, err
	}
	if q.page, err = device.NewPage(2*ibv.PageSize, ibv.LocalWrite); err != nil {
		destroy(q.qp)
		return nil, err
	}
	ours := wire.Connection{NIC: r.remote.Index, Endpoint: q.qp.Endpoint}
	body, err := r.conn.call(ctx, wire.ConnectMethod, q.qp.Path.Append(ours.Append(nil)))
	if err == nil {
		err = q.connect(body)
	}
	if err == nil {
		err = q.probe(ctx, patient)
	}
	if err != nil {
		q.free()
		return nil, err
	}
	q.maxMessage = uint64(min(port.MaxMessage, q.remote.MaxMessage, maxMessage))
	return q, nil
}

// connect joins the queue pair to the one in the owner's reply.
func (q *queue) connect(reply []byte) (err error) {
	if q.remote, err = wire.ParseConnection(reply); err != nil {
		return err
	}
	theirs := wire.PathAfterConnection(reply)
	q.qp.Agree(theirs)
	if ours := q.qp.Path.PartitionKey; theirs != nil && ours != 0 && theirs.PartitionKey != 0 && !ibv.SamePartition(ours, theirs.PartitionKey) {
		return fmt.Errorf("the partition key is %#x here and %#x at the owner (see rdma_partition_key)", ours, theirs.PartitionKey)
	}
	return q.qp.Connect(q.remote.Endpoint)
}

func (r *rail) String() string {
	text := r.pair.String()
	if len(r.queues) > 1 {
		text += fmt.Sprintf(" by %d queue pairs", len(r.queues))
	}
	if path := r.queues[0].qp.Path; r.local.Link != wire.EFA {
		if path.HasTrafficClass {
			text += fmt.Sprintf(" in traffic class %d", path.TrafficClass)
		}
		if path.HasServiceLevel {
			text += fmt.Sprintf(" at service level %d", path.ServiceLevel)
		}
	}
	return text
}
