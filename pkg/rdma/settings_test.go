package rdma

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSettingsAreReadAsPeopleTypeThem(t *testing.T) {
	for _, c := range []struct {
		name, text string
		want       Settings
	}{
		{"rdma_allow_tcp_fallback", "off", Settings{DisableTCPFallback: true}},
		{"rdma_allow_tcp_fallback", "", Settings{}},
		{"rdma_disable_memory_transport", " Yes\n", Settings{DisableMemoryTransport: true}},
		{"rdma_max_chunk_size_mb", "8", Settings{MaxChunkSizeMB: 8}},
		{"rdma_port", "7000 - 7099", Settings{Port: "7000 - 7099"}},
		{"rdma_advertise_host", "[::1]:80", Settings{AdvertiseHost: "[::1]:80"}},
		{"rdma_qp_init_timeout", "1min 30s", Settings{QPInitTimeout: 90 * time.Second}},
		{"rdma_qp_init_timeout", "2.5", Settings{QPInitTimeout: 2500 * time.Millisecond}},
		{"rdma_cq_busy_poll_window", "5e-05", Settings{CQBusyPollWindow: 50 * time.Microsecond}},
		{"rdma_cq_busy_poll_window", "10 millis", Settings{CQBusyPollWindow: 10 * time.Millisecond}},
		{"rdma_cq_busy_poll_window", "0ms", Settings{CQBusyPollWindow: -1}},
		{"rdma_gid_index", "0", Settings{GIDIndex: new(0)}},
		{"rdma_peer_device_affinity", "groups: a, b | c", Settings{PeerDeviceAffinity: "groups: a, b | c"}},
		{"rdma_qps_per_cq", "4", Settings{}},
	} {
		var s Settings
		require.NoError(t, s.Set(c.name, c.text))
		assert.Equal(t, c.want, s)
	}
}

func TestBadSettingIsNamedAndChangesNothing(t *testing.T) {
	for name, texts := range map[string][]string{
		"rdma_allow_tcp_fallback":       {"maybe", "2"},
		"rdma_max_chunk_size_mb":        {"0", "-1", "1.5", "True", "99999999999999999999"},
		"rdma_tcp_fallback_parallelism": {"0", "100000"},
		"rdma_port":                     {"65536", "9-1", "0-9", "http", "1-2-3"},
		"rdma_host":                     {"a b", "a\x00"},
		"rdma_advertise_host":           {"host:port", "host:0"},
		"rdma_qp_init_timeout":          {"0", "-1s", "soon", "nan"},
		"rdma_gid_index":                {"-1", "256", "x"},
		"rdma_ibverbs_target":           {"mlx5_0", "gpu:", "cpu:x", "nic:"},
		"rdma_peer_device_affinity":     {"all", "groups:", "groups:a,|b"},
		"rdma_nonsense":                 {"1"},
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

func FuzzSetting(f *testing.F) {
	for i, text := range []string{"on", "7000-7099", "groups:a,b|c", "gpu:1", "1min 30s", "[::1]:80", "1e309"} {
		f.Add(uint(i), text)
	}
	f.Fuzz(func(t *testing.T, which uint, text string) {
		var s Settings
		if err := s.Set(SettingNames()[which%uint(len(setters))], text); err != nil {
			require.ErrorIs(t, err, ErrInvalid)
			require.Zero(t, s)
		}
		require.NoError(t, s.check())
	})
}
