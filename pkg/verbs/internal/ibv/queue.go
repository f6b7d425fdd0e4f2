package ibv

/*
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/wire"
)

// QueuePair is a reliable-connected queue pair, or on EFA one that is made to look
// so, with a completion queue of its own. One goroutine may post while another waits.
type QueuePair struct {
	// Depth is how many requests may be outstanding.
	Depth int
	// Endpoint is what the other end needs to connect.
	Endpoint wire.Endpoint
	// Path is how it crosses the fabric: as its port would, until Agree.
	Path wire.Path

	device         *Device
	port           Port
	partitionIndex int
	channel        *C.struct_ibv_comp_channel
	cq             *C.struct_ibv_cq
	qp             *C.struct_ibv_qp
	slots          *C.struct_slot
	completions    *[64]C.struct_ibv_wc
	datagrams      *datagrams // nil unless on EFA
}

// NewInitiator returns a queue pair that posts, and grants its peer nothing.
func (d *Device) NewInitiator(port Port, depth int) (*QueuePair, error) {
	if d.efa != nil {
		depth = min(depth, int(d.efa.max_sq_wr))
	}
	return d.newQueuePair(port, min(depth, int(d.attr.max_qp_wr), int(d.attr.max_cqe)), true)
}

// NewTarget returns a queue pair that only answers its peer's reads and writes.
func (d *Device) NewTarget(port Port) (*QueuePair, error) { return d.newQueuePair(port, 1, false) }

func (d *Device) newQueuePair(port Port, depth int, posts bool) (*QueuePair, error) {
	if err := d.retain(); err != nil {
		return nil, err
	}
	q := &QueuePair{Depth: depth, Path: port.Path, device: d, port: port, partitionIndex: port.partitionIndex}
	q.Endpoint = wire.Endpoint{
		Sequence: rand.Uint32N(1 << 24), LID: port.LID, GID: port.GID.As16(),
		MTU: port.MTU, ReadDepth: d.readDepth(), MaxMessage: port.MaxMessage, ReadsOnly: d.ReadsOnly(),
	}
	if err := q.create(posts); err != nil {
		_ = q.Close()
		return nil, err
	}
	q.Endpoint.Number = uint32(q.qp.qp_num)
	return q, nil
}

func (q *QueuePair) create(posts bool) error {
	context, access := q.device.context, RemoteRead|RemoteWrite
	if posts {
		access = 0
		if _, err := fd.Open(q.createChannel); err != nil {
			return err
		}
		q.slots = (*C.struct_slot)(C.calloc(C.size_t(q.Depth), C.sizeof_struct_slot))
		if q.completions = new([64]C.struct_ibv_wc); q.slots == nil {
			return unix.ENOMEM
		}
	}
	// After an error every request completes, signalled or not.
	cq, errno := C.call_ibv_create_cq(context, C.int(q.Depth), nil, q.channel, rand.N(max(context.num_comp_vectors, 1)))
	if cq == nil && q.channel != nil && errors.Is(errno, unix.EOPNOTSUPP) { // older EFA has no interrupts
		q.closeChannel()
		cq, errno = C.call_ibv_create_cq(context, C.int(q.Depth), nil, nil, 0)
	}
	if q.cq = cq; cq == nil {
		return nullResult("ibv_create_cq", errno)
	}
	room := C.struct_ibv_qp_cap{max_send_wr: C.uint32_t(q.Depth), max_recv_wr: 1, max_send_sge: 1, max_recv_sge: 1}
	if q.device.efa != nil {
		return q.createDatagrams(room)
	}
	qp, errno := C.call_ibv_create_qp(q.device.pd, &C.struct_ibv_qp_init_attr{send_cq: cq, recv_cq: cq, qp_type: C.IBV_QPT_RC, cap: room})
	if q.qp = qp; qp == nil {
		return q.device.noQueuePair("ibv_create_qp", errno)
	}
	return q.modify(&C.struct_ibv_qp_attr{
		qp_state: C.IBV_QPS_INIT, port_num: C.uint8_t(q.port.Number), pkey_index: C.uint16_t(q.partitionIndex), qp_access_flags: C.uint(access),
	}, C.IBV_QP_PKEY_INDEX|C.IBV_QP_PORT|C.IBV_QP_ACCESS_FLAGS)
}

func (d *Device) noQueuePair(call string, errno error) error {
	err := nullResult(call, errno)
	if errors.Is(err, unix.ENOMEM) {
		err = fmt.Errorf("%w; the device has %d queue pairs for the whole host", err, d.attr.max_qp)
	}
	return err
}

func (q *QueuePair) createChannel() (int, error) {
	channel, errno := C.call_ibv_create_comp_channel(q.device.context)
	if q.channel = channel; channel == nil {
		return -1, nullResult("ibv_create_comp_channel", errno)
	}
	_ = unix.SetNonblock(int(channel.fd), true)
	return int(channel.fd), nil
}

func (q *QueuePair) closeChannel() {
	if q.channel != nil {
		fd.CloseWith(func() { C.call_ibv_destroy_comp_channel(q.channel) }, int(q.channel.fd))
		q.channel = nil
	}
}

func (q *QueuePair) modify(attr *C.struct_ibv_qp_attr, mask C.int) error {
	return failure("ibv_modify_qp", C.call_ibv_modify_qp(q.qp, attr, C.IBV_QP_STATE|mask))
}

// Request is one RDMA READ or WRITE. It has the layout of the shim's.
type Request struct {
	Local, Remote       uint64
	Size                uint32
	LocalKey, RemoteKey uint32
	Write               bool
	Fence               bool // it may not pass the requests before it, which only on EFA a read could
	_                   [2]byte
}

var _ = [1]int{}[unsafe.Sizeof(Request{})-C.sizeof_struct_request]

// Post posts a chain of up to Depth in one call, with ids from first on. Only the last
// completes visibly, unless one fails.
func (q *QueuePair) Post(requests []Request, first uint64) error {
	if q.datagrams != nil {
		return q.datagrams.post(requests, first)
	}
	return failure("ibv_post_send",
		C.post_chain(q.qp, q.slots, (*C.struct_request)(unsafe.Pointer(&requests[0])), C.int(len(requests)), C.uint64_t(first)))
}

// Completion is the end of a request and of all before it.
type Completion struct {
	ID  uint64
	Err error
}

// The failures that say nothing about the request itself.
var (
	ErrFlushed  = errors.New("flushed after another request's error")
	ErrNoAnswer = errors.New("the other device does not answer")
)

// Await polls for spin and then sleeps, for limit in all, and appends what has completed.
func (q *QueuePair) Await(done []Completion, spin, limit time.Duration) ([]Completion, error) {
	count := C.await_completions(q.cq, q.channel, &q.completions[0], C.int(len(q.completions)), C.int64_t(spin), C.int64_t(limit))
	if count < 0 {
		return done, errors.New("the completion queue has failed")
	}
	before := len(done)
	for i := range count {
		wc := &q.completions[i]
		c := Completion{ID: uint64(wc.wr_id)}
		switch wc.status {
		case C.IBV_WC_SUCCESS:
		case C.IBV_WC_WR_FLUSH_ERR:
			c.Err = ErrFlushed
		case C.IBV_WC_RETRY_EXC_ERR, C.IBV_WC_RESP_TIMEOUT_ERR:
			c.Err = ErrNoAnswer
		default:
			c.Err = fmt.Errorf("%s (vendor code %#x)", C.GoString(C.call_ibv_wc_status_str(wc.status)), wc.vendor_err)
		}
		done = append(done, c)
	}
	if q.datagrams != nil {
		return q.datagrams.inOrder(done, before), nil
	}
	return done, nil
}

// Flush makes every outstanding request complete, with ErrFlushed if need be.
func (q *QueuePair) Flush() error { return q.modify(&C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}, 0) }

// Close destroys the queue pair. Once it succeeds, the device touches no memory
// on its behalf. After a failure it can be called again.
func (q *QueuePair) Close() error {
	if q.qp != nil {
		if err := failure("ibv_destroy_qp", C.call_ibv_destroy_qp(q.qp)); !gone(err) {
			return err
		}
	}
	if q.cq != nil {
		C.call_ibv_destroy_cq(q.cq)
	}
	if q.datagrams != nil && q.datagrams.address != nil {
		C.call_ibv_destroy_ah(q.datagrams.address)
	}
	q.closeChannel()
	C.free(unsafe.Pointer(q.slots))
	q.device.Close()
	return nil
}
