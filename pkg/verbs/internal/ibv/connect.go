package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/wire"
)

const (
	// A request fails after seven tries of 4.096 µs × 2^ackTimeout. A count of 7 retries would
	// mean for ever on Soft-RoCE.
	retries = 6
	// A card waits 15 s in all. That outlasts congestion, and leaves a transfer
	// time to resume over another NIC.
	cardAckTimeout = 19
	// Soft-RoCE waits 1.9 s, since it runs where packets are often lost, and each loss costs a try.
	softAckTimeout = 16
	softRoCEVendor = 0xffffff
	maxAckTimeout  = 31
)

// RetryTime returns how long a request is tried for with that exponent.
func RetryTime(ackTimeout int) time.Duration { return (retries + 1) * 4096 << ackTimeout }

func (q *QueuePair) ackTimeout() (exponent int) {
	switch {
	case q.port.retryTime > 0:
		for exponent = 1; exponent < maxAckTimeout && RetryTime(exponent) < q.port.retryTime; {
			exponent++
		}
		return exponent
	case q.device.attr.vendor_id == softRoCEVendor:
		return softAckTimeout
	}
	return cardAckTimeout
}

// Agree takes from the peer's path what this side has no setting for, and comes before
// Connect. A peer of the first release has none, and is in the first partition of its table.
func (q *QueuePair) Agree(theirs *wire.Path) {
	ours := &q.Path
	if theirs == nil {
		if !q.port.partitionFixed {
			q.partitionIndex = 0
		}
		return
	}
	if !ours.HasTrafficClass && theirs.HasTrafficClass {
		ours.HasTrafficClass, ours.TrafficClass = true, theirs.TrafficClass
	}
	if !ours.HasServiceLevel && theirs.HasServiceLevel {
		ours.HasServiceLevel, ours.ServiceLevel = true, theirs.ServiceLevel
	}
	ours.NeedsGRH = ours.NeedsGRH || theirs.NeedsGRH
	if !q.port.partitionFixed && !SamePartition(ours.PartitionKey, theirs.PartitionKey) {
		if index, key := q.device.findPartition(&q.port, theirs.PartitionKey); key != 0 {
			q.partitionIndex, ours.PartitionKey = index, key
		}
	}
}

// addressOf returns how the port reaches a peer.
func (p *Port) addressOf(peer wire.Endpoint, path wire.Path) C.struct_ibv_ah_attr {
	to := C.struct_ibv_ah_attr{dlid: C.uint16_t(peer.LID), port_num: C.uint8_t(p.Number)}
	// Within one InfiniBand subnet a LID is enough, except for a virtual function.
	own := p.GID.As16()
	if p.Link != wire.InfiniBand || path.NeedsGRH || peer.LID == 0 || [8]byte(peer.GID[:]) != [8]byte(own[:]) {
		to.is_global = 1
		*(*[16]byte)(unsafe.Pointer(&to.grh.dgid)) = peer.GID
		to.grh.sgid_index, to.grh.hop_limit = C.uint8_t(p.GIDIndex), 255
	}
	if p.Link != wire.EFA {
		to.sl, to.grh.traffic_class = C.uint8_t(path.ServiceLevel), C.uint8_t(path.TrafficClass)
	}
	return to
}

// Connect joins the queue pair to its peer, at the smaller MTU and read depth.
func (q *QueuePair) Connect(peer wire.Endpoint) error {
	depth := C.uint8_t(min(q.Endpoint.ReadDepth, peer.ReadDepth))
	attr := C.struct_ibv_qp_attr{
		qp_state: C.IBV_QPS_RTR, path_mtu: C.int(min(q.port.MTU, peer.MTU)), pkey_index: C.uint16_t(q.partitionIndex),
		dest_qp_num: C.uint32_t(peer.Number), rq_psn: C.uint32_t(peer.Sequence), max_dest_rd_atomic: depth, min_rnr_timer: 12,
		ah_attr: q.port.addressOf(peer, q.Path),
	}
	if q.datagrams != nil {
		return q.connectDatagrams(&attr.ah_attr, peer)
	}
	mask := C.int(C.IBV_QP_AV | C.IBV_QP_PATH_MTU | C.IBV_QP_DEST_QPN | C.IBV_QP_RQ_PSN | C.IBV_QP_MAX_DEST_RD_ATOMIC | C.IBV_QP_MIN_RNR_TIMER)
	if q.partitionIndex != q.port.partitionIndex {
		mask |= C.IBV_QP_PKEY_INDEX
	}
	// On RoCE the kernel resolves the peer's address here, and waits only a second for that.
	err := q.modify(&attr, mask)
	for try := range 2 {
		if errors.Is(err, unix.ETIMEDOUT) {
			time.Sleep(100 * time.Millisecond << try)
			err = q.modify(&attr, mask)
		}
	}
	if err != nil {
		return err
	}
	return q.modify(&C.struct_ibv_qp_attr{
		qp_state: C.IBV_QPS_RTS, sq_psn: C.uint32_t(q.Endpoint.Sequence), max_rd_atomic: depth,
		timeout: C.uint8_t(q.ackTimeout()), retry_cnt: retries, rnr_retry: retries,
	}, C.IBV_QP_SQ_PSN|C.IBV_QP_MAX_QP_RD_ATOMIC|C.IBV_QP_TIMEOUT|C.IBV_QP_RETRY_CNT|C.IBV_QP_RNR_RETRY)
}
