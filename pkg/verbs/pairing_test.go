package verbs

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
)

func nics(tiers ...uint8) (all []wire.NIC) {
	for i, tier := range tiers {
		all = append(all, wire.NIC{Index: uint8(i), Tier: tier, Name: fmt.Sprint("n", i)})
	}
	return all
}

func rails(t *testing.T, local, remote []wire.NIC, affinity string, limit int) (names []string) {
	parsed, err := ParseAffinity(affinity)
	require.NoError(t, err)
	picked, _ := pick(candidates(local, remote, parsed), limit)
	for _, p := range picked {
		names = append(names, p.local.Name+p.remote.Name)
	}
	return names
}

func TestRailsJoinTheNearestNICsByNameAndUseNoneTwice(t *testing.T) {
	assert.ElementsMatch(t, []string{"n0n0", "n1n1"}, rails(t, nics(0, 0, 1, 1), nics(0, 0, 1, 1), "any", 8))
	assert.Len(t, rails(t, nics(0, 0, 0, 0), nics(0, 0, 0, 0), "any", 3), 3)
	assert.Equal(t, []string{"n0n2"}, rails(t, nics(0, 1, 1), nics(1, 1, 0), "any", 8))
}

func TestAffinityOutranksDistance(t *testing.T) {
	assert.ElementsMatch(t, []string{"n0n0", "n2n2"}, rails(t, nics(0, 1, 1), nics(1, 1, 0), "match_name", 8))
	assert.Equal(t, []string{"n1n2"}, rails(t, nics(0, 0, 2), nics(2, 2, 0), "groups:n0|n1,n2", 8))
	assert.Empty(t, rails(t, nics(0), nics(0), "groups:n5,n6", 8))
}

func TestRoCEIsNotPairedWithInfiniBand(t *testing.T) {
	assert.Empty(t, rails(t, nics(0), []wire.NIC{{Name: "n0", Link: wire.RoCE}}, "any", 8))
}

func TestHoldersSpreadOverAnOwnersNICs(t *testing.T) {
	seen := map[string]bool{}
	for range 200 {
		seen[rails(t, []wire.NIC{{Name: "x"}}, nics(0, 0, 0), "any", 8)[0]] = true
	}
	assert.Len(t, seen, 3)
}
