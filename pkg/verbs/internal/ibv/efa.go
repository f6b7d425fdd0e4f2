package ibv

// #include "shim.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"monarch_rdma/internal/wire"
)

var loadEFA = sync.OnceValue(func() error {
	if problem := C.load_efa(); problem != nil {
		return fmt.Errorf("it may be EFA, but %s (install rdma-core's providers)", C.GoString(problem))
	}
	return nil
})

func (d *Device) openEFA() error {
	if err := loadEFA(); err != nil {
		return err
	}
	d.efa = new(C.struct_efadv_device_attr)
	switch {
	case C.call_efadv_query_device(d.context, d.efa, C.sizeof_struct_efadv_device_attr) != 0:
		return errOtherKind
	case d.efa.device_caps&C.EFADV_DEVICE_ATTR_CAPS_RDMA_READ == 0:
		return errors.New("this generation of EFA has no RDMA READ")
	}
	return nil
}

// ReadsOnly reports whether the device, or its library, has no RDMA WRITE.
func (d *Device) ReadsOnly() bool {
	return d.efa != nil && d.efa.device_caps&C.EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE == 0
}

func (q *QueuePair) createDatagrams(room C.struct_ibv_qp_cap) error {
	attr := C.struct_ibv_qp_init_attr_ex{
		send_cq: q.cq, recv_cq: q.cq, cap: room, qp_type: C.IBV_QPT_DRIVER, pd: q.device.pd,
		comp_mask: C.IBV_QP_INIT_ATTR_PD | C.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, send_ops_flags: C.IBV_QP_EX_WITH_RDMA_READ,
	}
	if !q.device.ReadsOnly() {
		attr.send_ops_flags |= C.IBV_QP_EX_WITH_RDMA_WRITE
	}
	qp, errno := C.call_efadv_create_qp_ex(q.device.context, &attr,
		&C.struct_efadv_qp_init_attr{driver_qp_type: C.EFADV_QP_DRIVER_TYPE_SRD}, C.sizeof_struct_efadv_qp_init_attr)
	if q.qp = qp; qp == nil {
		return q.device.noQueuePair("efadv_create_qp_ex", errno)
	}
	q.datagrams = &datagrams{qp: qp}
	return q.modify(&C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_INIT, port_num: C.uint8_t(q.port.Number), qkey: C.uint32_t(q.Endpoint.Sequence)},
		C.IBV_QP_PKEY_INDEX|C.IBV_QP_PORT|C.IBV_QP_QKEY)
}

// connectDatagrams makes an address handle even for a target, whose device answers
// only peers that it has one for.
func (q *QueuePair) connectDatagrams(to *C.struct_ibv_ah_attr, peer wire.Endpoint) error {
	address, errno := C.call_ibv_create_ah(q.device.pd, to)
	if address == nil {
		return nullResult("ibv_create_ah", errno)
	}
	q.datagrams.address, q.datagrams.peer = address, peer
	if err := q.modify(&C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RTR}, 0); err != nil {
		return err
	}
	return q.modify(&C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_RTS}, C.IBV_QP_SQ_PSN)
}

// datagrams gives EFA's requests, which are reliable but each on its own, the
// completions of a connection: in order, one for a chain, and none good after a bad one.
type datagrams struct {
	qp      *C.struct_ibv_qp
	address *C.struct_ibv_ah
	peer    wire.Endpoint

	mu     sync.Mutex
	open   []datagram // not yet reported, oldest first
	oldest uint64     // the device's id for open[0]
	failed bool
}

type datagram struct {
	Completion
	fence       *fence // that waits for this request, or nil
	last, ended bool
}

// fence is a chain's last request, which is held back until the others have ended.
// It waits for no other chain, so that many small writes share their round trips.
type fence struct {
	Request
	id      uint64 // the device's
	waiting int
	failed  bool
}

func (d *datagrams) send(requests []Request, id uint64) error {
	if len(requests) == 0 {
		return nil
	}
	return failure("ibv_wr_complete", C.post_datagrams(d.qp, d.address, C.uint32_t(d.peer.Number), C.uint32_t(d.peer.Sequence),
		(*C.struct_request)(unsafe.Pointer(&requests[0])), C.int(len(requests)), C.uint64_t(id)))
}

// post takes a chain, of which only the last may be a fence.
func (d *datagrams) post(requests []Request, first uint64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	id := d.oldest + uint64(len(d.open))
	last := len(requests) - 1
	var held *fence
	if requests[last].Fence && last > 0 {
		held, requests = &fence{Request: requests[last], id: id + uint64(last), waiting: last}, requests[:last]
	}
	for i := range last {
		d.open = append(d.open, datagram{Completion: Completion{ID: first + uint64(i)}, fence: held})
	}
	d.open = append(d.open, datagram{Completion: Completion{ID: first + uint64(last)}, last: true})
	return d.send(requests, id)
}

// end notes the end of a request, and sends the fence that waited only for that.
func (d *datagrams) end(request *datagram, err error) {
	request.ended, request.Err = true, err
	f := request.fence
	if f == nil {
		return
	}
	f.waiting--
	f.failed = f.failed || err != nil
	if f.waiting > 0 {
		return
	}
	err = ErrFlushed
	if !f.failed && !d.failed {
		err = d.send([]Request{f.Request}, f.id)
	}
	if err != nil {
		d.end(&d.open[f.id-d.oldest], err)
	}
}

// inOrder replaces the device's completions, from an index on, with those now due.
func (d *datagrams) inOrder(done []Completion, from int) []Completion {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, c := range done[from:] {
		if at := c.ID - d.oldest; at < uint64(len(d.open)) && !d.open[at].ended {
			d.end(&d.open[at], c.Err)
		}
	}
	for done = done[:from]; len(d.open) > 0; d.open, d.oldest = d.open[1:], d.oldest+1 {
		next := &d.open[0]
		if !next.ended {
			break
		}
		if d.failed {
			next.Err = cmp.Or(next.Err, ErrFlushed)
		}
		if d.failed = next.Err != nil; d.failed || next.last {
			done = append(done, next.Completion)
		}
	}
	return done
}
