package rdma

import (
	"cmp"
	"net/netip"
	"time"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs"
)

const (
	defaultStripeKB = 128
	maxStripeKB     = 1 << 20
)

// verbsOptions returns the ibverbs settings, with NCCL's where ours are not set.
func (s *Settings) verbsOptions() (verbs.Options, error) {
	o, err := s.ownVerbsOptions()
	s.followNCCL(&o)
	return o, err
}

func (s *Settings) ownVerbsOptions() (o verbs.Options, err error) {
	for _, bounds := range []struct {
		name        string
		value       *int
		least, most int
	}{
		{"rdma_gid_index", s.GIDIndex, 0, 255},
		{"rdma_traffic_class", s.TrafficClass, 0, 255},
		{"rdma_service_level", s.ServiceLevel, 0, wire.MaxServiceLevel},
		{"rdma_qps_per_peer", new(cmp.Or(s.QueuePairsPerPeer, 1)), 1, verbs.MaxQueuePairs},
		{"rdma_min_stripe_size_kb", new(cmp.Or(s.MinStripeSizeKB, 1)), 1, maxStripeKB},
	} {
		if v := bounds.value; v != nil && (*v < bounds.least || *v > bounds.most) {
			return o, invalid("%s cannot be %d: it is from %d to %d", bounds.name, *v, bounds.least, bounds.most)
		}
	}
	switch key := s.PartitionKey; {
	case key != nil && (*key < 0 || *key > 0xffff || *key&0x7fff == 0):
		return o, invalid("rdma_partition_key cannot be %#x: it is a key such as 0x8001, and not an index", *key)
	case s.MaxNICsPerBuffer < 0 || s.QPInitTimeout < 0:
		return o, invalid("rdma_max_nics_per_buffer and rdma_qp_init_timeout have to be above zero")
	case s.QPRetryTimeout < 0:
		return o, invalid("rdma_qp_retry_timeout has to be above zero")
	}
	o = verbs.Options{
		VisibleGPUs: s.visibleGPUs, MaxNICs: s.MaxNICsPerBuffer,
		GIDIndex: valueOr(s.GIDIndex, -1), RoCEGIDIndex: -1, PartitionIndex: -1,
		Path: wire.Path{
			HasTrafficClass: s.TrafficClass != nil, TrafficClass: uint8(valueOr(s.TrafficClass, 0)),
			HasServiceLevel: s.ServiceLevel != nil, ServiceLevel: uint8(valueOr(s.ServiceLevel, 0)),
			PartitionKey: uint16(valueOr(s.PartitionKey, 0)),
		},
		QueuePairs: s.QueuePairsPerPeer, MinStripe: uint64(cmp.Or(s.MinStripeSizeKB, defaultStripeKB)) << 10,
		InitTimeout: cmp.Or(s.QPInitTimeout, 30*time.Second), RetryTime: s.QPRetryTimeout, IdleTimeout: s.QPIdleTimeout,
		BusyPoll: max(cmp.Or(s.CQBusyPollWindow, 50*time.Microsecond), 0),
		NoDMABuf: valueOr(s.DisableDMABuf, false), OnDemand: s.HostODP, RegisterEarly: s.RegisterEarly,
	}
	if o.GIDSubnet, err = parseSubnet(s.GIDSubnet); err != nil {
		return o, invalid("rdma_gid_subnet cannot be %q: %w", s.GIDSubnet, err)
	}
	if o.NICs, err = verbs.ParseNICList(s.IbverbsNICs); err != nil {
		return o, invalid("rdma_ibverbs_nics cannot be %q: %w", s.IbverbsNICs, err)
	}
	if o.Target, err = verbs.ParseTarget(s.IbverbsTarget); err != nil {
		return o, invalid("rdma_ibverbs_target cannot be %q: %w", s.IbverbsTarget, err)
	}
	if o.Affinity, err = verbs.ParseAffinity(s.PeerDeviceAffinity); err != nil {
		return o, invalid("rdma_peer_device_affinity cannot be %q: %w", s.PeerDeviceAffinity, err)
	}
	return o, nil
}

func valueOr[T any](value *T, otherwise T) T {
	if value == nil {
		return otherwise
	}
	return *value
}

func parseSubnet(text string) (netip.Prefix, error) {
	subnet, err := netip.ParsePrefix(text)
	if err != nil && text != "" {
		return subnet, invalid("expected a subnet such as 10.1.0.0/16")
	}
	return subnet.Masked(), nil
}

// Devices returns lines for people to read: each RDMA port as the settings would use it or why
// it is of no use, and then what has been made of each NCCL_ variable.
func (m *Manager) Devices() []string {
	lines := m.verbs.Describe()
	for _, note := range m.settings.Load().followNCCL(new(verbs.Options)) {
		lines = append(lines, note.text)
	}
	return lines
}
