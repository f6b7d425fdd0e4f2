package topology

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBondHasALinkForEachMember(t *testing.T) {
	root := t.TempDir()
	for path, text := range map[string]string{
		"class/infiniband/a/ports/1/gid_attrs/ndevs/0": "eth0\n",
		"class/infiniband/a/ports/1/gid_attrs/ndevs/3": "lag\n",
		"class/net/lag/bonding/slaves":                 "eth0 eth1 eth2\n",
	} {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, path)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(root, path), []byte(text), 0o644))
	}
	s := Sysfs(root)
	assert.Equal(t, []int{1, 3, 2}, []int{s.Links(Port{"a", 1}, 0), s.Links(Port{"a", 1}, 3), s.Links(Port{"mlx5_bond_0", 1}, 3)})
}
