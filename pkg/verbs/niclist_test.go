package verbs

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestListOfNICsIsReadAsNCCLReadsIt(t *testing.T) {
	for text, want := range map[string][4]bool{ // for mlx5_1, its second port, mlx5_10 and ibp5s0
		"all":                {true, true, true, true},
		"mlx5":               {true, true, true, false},
		"mlx5_1":             {true, true, true, false},
		"=mlx5_1, ibp5s0,":   {true, true, false, true},
		"=mlx5_1:2,=mlx5_10": {false, true, true, false},
		"=mlx5_1:1:0:1":      {true, false, false, false},
		"=mlx5_1::3":         {true, true, false, false},
		"^mlx5_1":            {false, false, false, true},
		"^=mlx5_1:1,^ibp5s0": {false, true, true, false},
	} {
		l, err := ParseNICList(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, [4]bool{l.has("mlx5_1", 1), l.has("mlx5_1", 2), l.has("mlx5_10", 1), l.has("ibp5s0", 1)}, text)
	}
}
