package rdma

import (
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/misspelt"
)

// Settings configure a [Manager]. The zero value is the defaults.
// docs/settings.md describes each under the name in its comment.
//
// A setting's variable, such as MONARCH_RDMA_ENCRYPT, wins over its field. To have it
// otherwise, see [Settings.ApplyEnvironment].
type Settings struct {
	DisableMemoryTransport bool // rdma_disable_memory_transport
	DisableIbverbs         bool // rdma_disable_ibverbs
	DisableTCPFallback     bool // the opposite of rdma_allow_tcp_fallback
	DisableHugePages       bool // rdma_disable_huge_pages
	MaxChunkSizeMB         int  // rdma_max_chunk_size_mb
	TCPParallelism         int  // rdma_tcp_fallback_parallelism

	IbverbsTarget      string        // rdma_ibverbs_target
	PeerDeviceAffinity string        // rdma_peer_device_affinity
	MaxNICsPerBuffer   int           // rdma_max_nics_per_buffer
	GIDIndex           *int          // rdma_gid_index
	QPInitTimeout      time.Duration // rdma_qp_init_timeout
	CQBusyPollWindow   time.Duration // rdma_cq_busy_poll_window; negative for none
	QPIdleTimeout      time.Duration // rdma_qp_idle_timeout; negative for none
	MinStripeSizeKB    int           // rdma_min_stripe_size_kb
	HostODP            bool          // rdma_host_odp
	RegisterEarly      bool          // rdma_register_early
	visibleGPUs        string

	// Where one of these or GIDIndex is zero, NCCL's variable for the same thing is followed.
	IbverbsNICs       string        // rdma_ibverbs_nics: such as "mlx5_0,mlx5_1" or "^mlx5_2"
	GIDSubnet         string        // rdma_gid_subnet
	TrafficClass      *int          // rdma_traffic_class
	ServiceLevel      *int          // rdma_service_level
	PartitionKey      *int          // rdma_partition_key
	QueuePairsPerPeer int           // rdma_qps_per_peer
	QPRetryTimeout    time.Duration // rdma_qp_retry_timeout
	DisableDMABuf     *bool         // rdma_disable_dmabuf
	nccl              ncclValues

	// These are fixed by the first buffer, which opens the listener.
	Host          string // rdma_host: such as "10.0.0.0/8", "eth0,ib0" or "^docker"
	Port          string // rdma_port: a number, or a range such as "7000-7099"
	AdvertiseHost string // rdma_advertise_host

	// Encrypt is rdma_encrypt. It is fixed by the first buffer or transfer.
	Encrypt bool

	// Logger hears of each route chosen: as a warning where a better one should
	// have worked, otherwise as information. Nil means [slog.Default].
	Logger *slog.Logger
	// Debug also prints the devices and every such line to standard error.
	Debug bool

	environmentApplied bool   // by the program, so a manager does not apply it again
	strayVariables     string // warnings about that environment, one to a line
}

const (
	defaultChunkMB = 64
	maxParallelism = 256
)

// setters parse each setting from text. Empty text gives the default.
var setters = map[string]func(s *Settings, text string) error{
	"rdma_allow_tcp_fallback": func(s *Settings, text string) error {
		allow, err := parseBool(text, true)
		s.DisableTCPFallback = !allow
		return err
	},
	"rdma_disable_memory_transport": boolean(func(s *Settings) *bool { return &s.DisableMemoryTransport }),
	"rdma_disable_ibverbs":          boolean(func(s *Settings) *bool { return &s.DisableIbverbs }),
	"rdma_disable_huge_pages":       boolean(func(s *Settings) *bool { return &s.DisableHugePages }),
	"rdma_max_chunk_size_mb":        count(func(s *Settings) *int { return &s.MaxChunkSizeMB }),
	"rdma_tcp_fallback_parallelism": count(func(s *Settings) *int { return &s.TCPParallelism }),
	"rdma_host":                     text(func(s *Settings) *string { return &s.Host }),
	"rdma_port":                     text(func(s *Settings) *string { return &s.Port }),
	"rdma_advertise_host":           text(func(s *Settings) *string { return &s.AdvertiseHost }),
	"rdma_ibverbs_target":           text(func(s *Settings) *string { return &s.IbverbsTarget }),
	"rdma_peer_device_affinity":     text(func(s *Settings) *string { return &s.PeerDeviceAffinity }),
	"rdma_max_nics_per_buffer":      count(func(s *Settings) *int { return &s.MaxNICsPerBuffer }),
	"rdma_qp_init_timeout":          duration(func(s *Settings) *time.Duration { return &s.QPInitTimeout }),
	"rdma_cq_busy_poll_window":      duration(func(s *Settings) *time.Duration { return &s.CQBusyPollWindow }),
	"rdma_gid_index":                number(func(s *Settings) **int { return &s.GIDIndex }),
	"rdma_gid_subnet":               text(func(s *Settings) *string { return &s.GIDSubnet }),
	"rdma_ibverbs_nics":             text(func(s *Settings) *string { return &s.IbverbsNICs }),
	"rdma_traffic_class":            number(func(s *Settings) **int { return &s.TrafficClass }),
	"rdma_service_level":            number(func(s *Settings) **int { return &s.ServiceLevel }),
	"rdma_partition_key":            number(func(s *Settings) **int { return &s.PartitionKey }),
	"rdma_qps_per_peer":             count(func(s *Settings) *int { return &s.QueuePairsPerPeer }),
	"rdma_min_stripe_size_kb":       count(func(s *Settings) *int { return &s.MinStripeSizeKB }),
	"rdma_qp_retry_timeout":         duration(func(s *Settings) *time.Duration { return &s.QPRetryTimeout }),
	"rdma_qp_idle_timeout":          duration(func(s *Settings) *time.Duration { return &s.QPIdleTimeout }),
	"rdma_host_odp":                 boolean(func(s *Settings) *bool { return &s.HostODP }),
	"rdma_register_early":           boolean(func(s *Settings) *bool { return &s.RegisterEarly }),
	"rdma_disable_dmabuf": func(s *Settings, text string) error {
		disable, err := parseBool(text, false)
		if s.DisableDMABuf = nil; text != "" {
			s.DisableDMABuf = &disable
		}
		return err
	},
	"rdma_encrypt": boolean(func(s *Settings) *bool { return &s.Encrypt }),

	// Monarch's internals, which have nothing to govern here.
	"rdma_qps_per_cq":             ignored,
	"rdma_runtime_worker_threads": ignored,
	"rdma_cq_poller_per_device":   ignored,
}

// SettingNames lists the names that [Settings.Set] takes.
func SettingNames() []string { return slices.Sorted(maps.Keys(setters)) }

// Set changes one setting, given as people type it. Empty text restores the
// default. On an error, s is as it was.
func (s *Settings) Set(name, text string) error {
	set := setters[name]
	if set == nil {
		return invalid("%s", misspelt.Setting(name, SettingNames()))
	}
	changed := *s
	if err := set(&changed, strings.TrimSpace(text)); err != nil {
		return invalid("%s cannot be %q: %w", name, text, err)
	}
	if err := changed.check(); err != nil {
		return err
	}
	*s = changed
	return nil
}

func (s *Settings) check() error {
	switch {
	case s.MaxChunkSizeMB < 0:
		return invalid("rdma_max_chunk_size_mb cannot be %d", s.MaxChunkSizeMB)
	case s.TCPParallelism < 0 || s.TCPParallelism > maxParallelism:
		return invalid("rdma_tcp_fallback_parallelism cannot be %d: it is from 1 to %d", s.TCPParallelism, maxParallelism)
	}
	if _, err := s.binding(); err != nil {
		return err
	}
	_, err := s.verbsOptions()
	return err
}

func (s *Settings) binding() (link.Binding, error) {
	b, err := link.ParseBinding(s.Host, s.Port, s.AdvertiseHost)
	b.Encrypt = s.Encrypt
	b.Warn = func(err error) { s.log(slog.LevelWarn, err.Error()) }
	return b, err
}
