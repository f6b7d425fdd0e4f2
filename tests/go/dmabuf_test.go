package rdma_test

import (
	"bytes"
	"log/slog"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDMABufThatIsSwitchedOffIsNotUsed(t *testing.T) {
	if needGPU(t); os.Getenv("RDMA_TEST_STANDINS") == "" {
		t.Skip("needs a host that is known to lack nvidia_peermem: see scripts/test-gpu")
	}
	owner := startProcess(t, "ibverbs", "STANDIN_CUDA=no-peermem", "NCCL_DMABUF_ENABLE=0")
	b := owner.expose(64, 1)
	logOfRead := func() string {
		var log bytes.Buffer
		settings, local := settingsFor("ibverbs"), make([]byte, 64)
		settings.Logger = slog.New(slog.NewTextHandler(&log, nil))
		require.NoError(t, newManager(t, settings).Read(t.Context(), local, b))
		require.Equal(t, pattern(64, 1), local)
		return log.String()
	}
	assert.Regexp(t, `using staging.*by dma-buf \(it is off: see rdma_disable_dmabuf`, logOfRead())
	owner.call("Set", [2]string{"rdma_disable_dmabuf", "false"}, nil)
	assert.Contains(t, logOfRead(), "using ibverbs to reach GPU")
}
