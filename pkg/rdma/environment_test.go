package rdma

import (
	"bytes"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestManagerObeysTheVariablesWhateverItIsGiven(t *testing.T) {
	t.Setenv("MONARCH_RDMA_ENCRYPT", "1")
	t.Setenv("MONARCH_RDMA_HOST", "127.0.0.1")
	m, err := NewManager(Settings{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer func() { require.NoError(t, m.Close(t.Context())) }()
	require.True(t, m.Settings().Encrypt)

	edited := m.Settings()
	edited.Encrypt = false
	for _, s := range []Settings{{MaxChunkSizeMB: 1}, edited} {
		require.NoError(t, m.Configure(s))
		assert.True(t, m.Settings().Encrypt)
		assert.Equal(t, s.MaxChunkSizeMB, m.Settings().MaxChunkSizeMB)
	}
	b, err := m.Expose(make([]byte, 8))
	require.NoError(t, err)
	assert.True(t, b.handle.Owner.Encrypts)
}

func TestProgramThatAppliesTheEnvironmentItselfHasTheLastWord(t *testing.T) {
	t.Setenv("MONARCH_RDMA_MAX_CHUNK_SIZE_MB", "lots")
	_, err := NewManager(Settings{})
	require.ErrorIs(t, err, ErrInvalid)
	require.ErrorContains(t, err, "MONARCH_RDMA_MAX_CHUNK_SIZE_MB")

	s := Settings{MaxChunkSizeMB: 2}
	require.NoError(t, s.ApplyEnvironment(func(string) string { return "" }))
	m, err := NewManager(s)
	require.NoError(t, err)
	assert.Equal(t, 2, m.Settings().MaxChunkSizeMB)
}

func TestUnknownVariableIsLoggedOnceWithTheNearest(t *testing.T) {
	strayWarnings.Clear()
	want := map[string]string{
		"MONARCH_RDMA_ENCRYPTION":  "did you mean MONARCH_RDMA_ENCRYPT?",
		"MONARCH_RDMA_PARALLELISM": "did you mean MONARCH_RDMA_TCP_FALLBACK_PARALLELISM?",
		"MONARCH_RDMA_DEBUG":       "did you mean MONARCH_DEBUG_RDMA?",
		"monarch_rdma_port":        "did you mean MONARCH_RDMA_PORT?",
	}
	for name := range want {
		t.Setenv(name, "1")
	}
	t.Setenv("MONARCH_RDMA_QPS_PER_CQ", "4")
	t.Setenv("MONARCH_FILE_LOG", "debug")
	var log bytes.Buffer
	for range 2 {
		_, err := NewManager(Settings{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		require.NoError(t, err)
	}
	assert.Equal(t, len(want), strings.Count(log.String(), "level=WARN"), log.String())
	for name, advice := range want {
		assert.Regexp(t, name+" .*"+strings.ReplaceAll(advice, "?", `\?`), log.String())
	}
}
