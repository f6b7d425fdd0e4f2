package rdma

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs"
)

func optionsUnder(t *testing.T, variables map[string]string) verbs.Options {
	var s Settings
	require.NoError(t, s.ApplyEnvironment(func(name string) string { return variables[name] }))
	o, err := s.verbsOptions()
	require.NoError(t, err)
	return o
}

var tunedForNCCL = map[string]string{
	"NCCL_IB_HCA": `"=mlx5_0:1"`, "NCCL_IB_TC": "0x6a", "NCCL_IB_SL": " 3\r", "NCCL_IB_PKEY": "1", "NCCL_IB_GID_INDEX": "3",
	"NCCL_IB_ADDR_RANGE": "10.1.2.3/16", "NCCL_IB_QPS_PER_CONNECTION": "64", "NCCL_IB_TIMEOUT": "22", "NCCL_DMABUF_ENABLE": "0",
}

func TestNCCLsVariablesAreFollowed(t *testing.T) {
	want := optionsUnder(t, nil)
	want.NICs, _ = verbs.ParseNICList("=mlx5_0:1")
	want.NICs.FromNCCL = true
	want.Path = wire.Path{HasTrafficClass: true, TrafficClass: 106, HasServiceLevel: true, ServiceLevel: 3}
	want.PartitionIndex, want.RoCEGIDIndex, want.GIDSubnet = 1, 3, netip.MustParsePrefix("10.1.0.0/16")
	want.ConnectedQueuePairs, want.RetryTime, want.NoDMABuf = 16, 7*4096*time.Nanosecond<<22, true
	assert.Equal(t, want, optionsUnder(t, tunedForNCCL))
}

func TestOurSettingsWinOverNCCLsEvenAtTheirDefaults(t *testing.T) {
	variables := map[string]string{
		"MONARCH_RDMA_IBVERBS_NICS": "all", "MONARCH_RDMA_TRAFFIC_CLASS": "0", "MONARCH_RDMA_SERVICE_LEVEL": "0",
		"MONARCH_RDMA_PARTITION_KEY": "0xFFFF", "MONARCH_RDMA_GID_INDEX": "0", "MONARCH_RDMA_QPS_PER_PEER": "1",
		"MONARCH_RDMA_QP_RETRY_TIMEOUT": "15s", "MONARCH_RDMA_DISABLE_DMABUF": "no",
	}
	want := optionsUnder(t, variables)
	for name, value := range tunedForNCCL {
		variables[name] = value
	}
	assert.Equal(t, want, optionsUnder(t, variables))
	assert.Zero(t, optionsUnder(t, map[string]string{"NCCL_IB_HCA": "mlx5_0", "MONARCH_RDMA_IBVERBS_TARGET": "nic:mlx5_1"}).NICs)
}

func TestNCCLsDefaultsAndNonsenseChangeNothing(t *testing.T) {
	for _, value := range []string{"-1", "$(UNSET)", "1e99/"} {
		variables := map[string]string{}
		for name := range tunedForNCCL {
			variables[name] = value
		}
		assert.Equal(t, optionsUnder(t, nil), optionsUnder(t, variables), value)
	}
}

func TestBadFabricSettingIsNamedAndChangesNothing(t *testing.T) {
	for name, texts := range map[string][]string{
		"rdma_traffic_class":      {"256", "-1", "af31"},
		"rdma_service_level":      {"16", "1.5"},
		"rdma_partition_key":      {"0", "0x8000", "0x10000", "ffff"},
		"rdma_gid_subnet":         {"10.0.0.1", "10.0.0.0/33"},
		"rdma_ibverbs_nics":       {"^", "mlx5_*", "mlx5_0,^mlx5_1", "mlx5_0:x", "mlx5_0;mlx5_1"},
		"rdma_qps_per_peer":       {"0", "17"},
		"rdma_min_stripe_size_kb": {"0", "2000000"},
		"rdma_qp_retry_timeout":   {"0", "long"},
		"rdma_disable_dmabuf":     {"maybe"},
	} {
		for _, text := range texts {
			var s Settings
			err := s.Set(name, text)
			require.ErrorIs(t, err, ErrInvalid, "%s=%q", name, text)
			assert.ErrorContains(t, err, name)
			assert.Zero(t, s)
		}
	}
}
