package rdma_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

func TestInterleavedSignalsToManyOwnersEachReachTheirOwn(t *testing.T) {
	m := newManager(t, settingsFor("memory"))
	action := m.NewAction()
	var signals []rdma.Buffer
	for range 5 {
		signals = append(signals, must(newManager(t, settingsFor("memory")).NewSignal()))
	}
	for range 3 {
		for i, signal := range signals {
			require.NoError(t, action.Signal(signal, int64(i)))
		}
	}
	require.NoError(t, action.Run(t.Context()))
	for i, signal := range signals {
		assert.EqualValues(t, 3*i, must(m.Wait(t.Context(), signal, 0)))
	}
}

func TestErrorOfAHugeBatchIsShortAndLeadsWithItsCause(t *testing.T) {
	m := newManager(t, settingsFor("memory"))
	live, dropped := must(m.Expose(make([]byte, 8))), must(m.Expose(make([]byte, 8)))
	require.NoError(t, m.Drop(t.Context(), dropped))
	action := m.NewAction()
	for i, dst := range slices.Collect(slices.Chunk(make([]byte, 8*10_000), 8)) {
		require.NoError(t, action.Read(dst, []rdma.Buffer{dropped, live}[i%2]))
	}
	const cause = "the buffer was dropped, or is not known to its owner"
	assert.EqualError(t, action.Run(t.Context()), fmt.Sprintf(
		"%s; 5000 of 10000 operations failed:\n  operation 0, 2, 4, 6 and 4996 more, read on %s over memory: %[1]s", cause, live.Owner()))

	for _, cause := range []string{"short", string(bytes.Repeat([]byte("long "), 300))} {
		manyOwners := &rdma.TransferError{Operations: 5000}
		for i := range manyOwners.Operations {
			manyOwners.Failures = append(manyOwners.Failures, rdma.Failure{Index: i, Operation: "read", Owner: fmt.Sprint(i), Err: errors.New(cause)})
		}
		assert.Less(t, len(manyOwners.Error()), 4000)
		assert.Regexp(t, `\n  and 499\d more`, manyOwners.Error())
	}
}
