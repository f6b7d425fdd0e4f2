package rdma

import (
	"fmt"
	"log/slog"
	"strconv"
	"strings"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs"
)

// ncclVariables are followed where our setting is not set, since a cluster's makers have
// often tuned them for its fabric. follow changes nothing if it fails.
var ncclVariables = [...]struct {
	name, setting string
	isSet         func(*Settings) bool
	follow        func(o *verbs.Options, text string) error
}{
	{
		"NCCL_IB_HCA", "rdma_ibverbs_nics",
		func(s *Settings) bool {
			target, _ := verbs.ParseTarget(s.IbverbsTarget)
			return s.IbverbsNICs != "" || target.IsNIC()
		},
		func(o *verbs.Options, text string) (err error) {
			o.NICs, err = verbs.ParseNICList(text)
			o.NICs.FromNCCL = err == nil
			return err
		},
	},
	{
		"NCCL_IB_TC", "rdma_traffic_class", func(s *Settings) bool { return s.TrafficClass != nil },
		ncclNumber(0, 255, func(o *verbs.Options, n int) { o.Path.HasTrafficClass, o.Path.TrafficClass = true, uint8(n) }),
	},
	{
		"NCCL_IB_SL", "rdma_service_level", func(s *Settings) bool { return s.ServiceLevel != nil },
		ncclNumber(0, wire.MaxServiceLevel, func(o *verbs.Options, n int) { o.Path.HasServiceLevel, o.Path.ServiceLevel = true, uint8(n) }),
	},
	{
		"NCCL_IB_PKEY", "rdma_partition_key", func(s *Settings) bool { return s.PartitionKey != nil },
		ncclNumber(0, 0x7ffe, func(o *verbs.Options, n int) { o.PartitionIndex = n }),
	},
	{
		"NCCL_IB_GID_INDEX", "rdma_gid_index", choosesGID,
		ncclNumber(0, 255, func(o *verbs.Options, n int) { o.RoCEGIDIndex = n }),
	},
	{
		"NCCL_IB_ADDR_RANGE", "rdma_gid_subnet", choosesGID,
		func(o *verbs.Options, text string) (err error) {
			o.GIDSubnet, err = parseSubnet(text)
			return err
		},
	},
	{
		"NCCL_IB_QPS_PER_CONNECTION", "rdma_qps_per_peer", func(s *Settings) bool { return s.QueuePairsPerPeer != 0 },
		ncclNumber(1, 128, func(o *verbs.Options, n int) { o.ConnectedQueuePairs = min(n, verbs.MaxQueuePairs) }),
	},
	{
		"NCCL_IB_TIMEOUT", "rdma_qp_retry_timeout", func(s *Settings) bool { return s.QPRetryTimeout != 0 },
		ncclNumber(1, 31, func(o *verbs.Options, n int) { o.RetryTime = verbs.RetryTime(n) }),
	},
	{
		"NCCL_DMABUF_ENABLE", "rdma_disable_dmabuf", func(s *Settings) bool { return s.DisableDMABuf != nil },
		ncclNumber(0, 1, func(o *verbs.Options, n int) { o.NoDMABuf = n == 0 }),
	},
}

// ncclValues has a value for each of ncclVariables, whose type cannot give it its length.
type ncclValues [9]string

var _ = [1]int{}[len(ncclVariables)-len(ncclValues{})]

func choosesGID(s *Settings) bool { return s.GIDIndex != nil || s.GIDSubnet != "" }

// ncclNumber reads decimal, hexadecimal and octal, as NCCL does.
func ncclNumber(least, most int, set func(*verbs.Options, int)) func(*verbs.Options, string) error {
	return func(o *verbs.Options, text string) error {
		n, err := strconv.ParseInt(text, 0, 32)
		if err != nil || int(n) < least || int(n) > most {
			return invalid("expected a whole number from %d to %d", least, most)
		}
		set(o, int(n))
		return nil
	}
}

// readNCCL takes each variable that is not blank.
func (s *Settings) readNCCL(getenv func(string) string) {
	for i, v := range &ncclVariables {
		// An env file leaves its quotes on.
		if text := strings.Trim(getenv(v.name), " \t\r\n\"'"); text != "" {
			s.nccl[i] = text
		}
	}
}

// ncclNote says what has been made of a variable.
type ncclNote struct {
	text string
	bad  bool
}

// followNCCL fills in the options that have no setting. A bad value is no error, since it was not meant for us.
func (s *Settings) followNCCL(o *verbs.Options) (notes []ncclNote) {
	for i, v := range &ncclVariables {
		text := s.nccl[i]
		if text == "" || text == "-1" { // NCCL's way to write its default
			continue
		}
		outcome, bad := "is followed, since "+v.setting+" is not set", false
		if v.isSet(s) {
			outcome = "is not followed, since a setting of ours decides that"
		} else if err := v.follow(o, text); err != nil {
			outcome, bad = fmt.Sprintf("is not followed for %s: %v", v.setting, err), true
		}
		notes = append(notes, ncclNote{fmt.Sprintf("%s=%s %s", v.name, text, outcome), bad})
	}
	return notes
}

// warnOfNCCL logs the variables that cannot be followed, on a host where they would matter.
func (m *Manager) warnOfNCCL() {
	s := m.settings.Load()
	for _, note := range s.followNCCL(new(verbs.Options)) {
		if note.bad && !s.DisableIbverbs && m.verbs.Available() {
			s.log(slog.LevelWarn, note.text)
		}
	}
}
