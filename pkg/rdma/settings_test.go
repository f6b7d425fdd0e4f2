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
		{"rdma_advertise_host", "2001:db8::1", Settings{AdvertiseHost: "2001:db8::1"}},
		{"rdma_advertise_host", "fe80::1%eth0", Settings{AdvertiseHost: "fe80::1%eth0"}},
		{"rdma_advertise_host", "10-0-0-1.my_job.svc.:80", Settings{AdvertiseHost: "10-0-0-1.my_job.svc.:80"}},
		{"rdma_advertise_host", "3f4e5a6b7c89", Settings{AdvertiseHost: "3f4e5a6b7c89"}},
		{"rdma_host", "node-1.example.com", Settings{Host: "node-1.example.com"}},
		{"rdma_host", "^= docker0, lo", Settings{Host: "^= docker0, lo"}},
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
		"rdma_host": {
			"a\x00", "^", ",", "eth0,^ib0", "^docker*", "eth0;ib0", "eth0,$IB", "['eth0', 'ib0']", "eth0,0.0.0.0", "eth0,node-1.example.com",
			"10.0.0.1:7000", "tcp://10.0.0.1", "10.0.0.0/33", "$(POD_IP)", "224.0.0.1", "255.255.255.255",
		},
		"rdma_advertise_host": {
			"host:port", "host:0", "0.0.0.0", "0.0.0.0:7000", "::", "[::]:7000", "::ffff:0.0.0.0", "tcp://127.0.0.1:7000", "$(POD_IP)", "${POD_IP}",
			"127.0.0.1,127.0.0.2", "127.0.0.1 127.0.0.2", "127.0.0.1/8", ":7000", "7000", "10.0.0.256", "224.0.0.1", "*", "None", "user@host", "a..b",
		},
		"rdma_qp_init_timeout":      {"0", "-1s", "soon", "nan"},
		"rdma_gid_index":            {"-1", "256", "x"},
		"rdma_ibverbs_target":       {"mlx5_0", "gpu:", "cpu:x", "nic:"},
		"rdma_peer_device_affinity": {"all", "groups:", "groups:a,|b"},
		"rdma_nonsense":             {"1"},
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
	for i, text := range []string{"on", "7000-7099", "groups:a,b|c", "gpu:1", "1min 30s", "[::1]:80", "1e309", "^=eth0, 10.0.0.0/8"} {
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
