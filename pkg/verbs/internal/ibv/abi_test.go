package ibv

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	constantLine = regexp.MustCompile(`^  (IBV_\w+) =`)
	structLine   = regexp.MustCompile(`^(struct \w+) \{( // stops early)?`)
	memberLine   = regexp.MustCompile(`^  .*?(?:\(\*(\w+)\)\(.*\)|(\w+)(?:\[\d+\])?);(?: // as (\S+))?$`)
)

// TestDeclarationsMatchTheRealHeader compiles one program against each header.
// It prints every constant, offset and size that abi.h declares.
func TestDeclarationsMatchTheRealHeader(t *testing.T) {
	if _, err := os.Stat("/usr/include/infiniband/verbs.h"); err != nil && os.Getenv("RDMA_TEST_NO_SKIPS") == "" {
		t.Skip("libibverbs-dev is not installed")
	}
	header, err := os.ReadFile("abi.h")
	require.NoError(t, err)
	var ours, theirs strings.Builder
	show := func(our, their string) {
		fmt.Fprintf(&ours, "printf(\"%s = %%ld\\n\", (long)(%s));\n", our, our)
		fmt.Fprintf(&theirs, "printf(\"%s = %%ld\\n\", (long)(%s));\n", our, their)
	}
	var structure string
	for line := range strings.SplitSeq(string(header), "\n") {
		if m := constantLine.FindStringSubmatch(line); m != nil {
			show(m[1], m[1])
		} else if m := structLine.FindStringSubmatch(line); m != nil {
			if structure = m[1]; m[2] == "" {
				show("sizeof("+structure+")", "sizeof("+structure+")")
			}
		} else if strings.HasPrefix(line, "  ") && !strings.Contains(line, "_skip") {
			m := memberLine.FindStringSubmatch(line)
			require.NotNil(t, m, line)
			our, their := m[1]+m[2], m[3]
			if their == "" {
				their = our
			}
			for _, form := range []string{"offsetof(%s, %s)", "sizeof(((%s *)0)->%s)"} {
				show(fmt.Sprintf(form, structure, our), fmt.Sprintf(form, structure, their))
			}
		}
	}
	// The compiler checks each function's type, and the linker that its version exists.
	const signatures = `
#include "functions.h"
#undef ibv_query_port
#define CHECK(version, result, name, parameters, arguments) \
  _Static_assert(__builtin_types_compatible_p(__typeof__(name), result parameters), #name); \
  __asm__(".symver " #name "," #name "@IBVERBS_" version); \
  void *use_##name = name;
IBV_FUNCTIONS(CHECK)`
	want := runC(t, "#include <infiniband/verbs.h>"+signatures, theirs.String(), "-libverbs")
	assert.Equal(t, want, runC(t, `#include "abi.h"`, ours.String()))
	assert.Greater(t, strings.Count(want, "\n"), 200)
}

func runC(t *testing.T, top, body string, flags ...string) string {
	program := filepath.Join(t.TempDir(), "program")
	cc := exec.Command("cc", append([]string{"-I.", "-o", program, "-x", "c", "-"}, flags...)...)
	cc.Stdin = strings.NewReader("#include <stdio.h>\n" + top + "\nint main(void) {\n" + body + "}\n")
	out, err := cc.CombinedOutput()
	require.NoError(t, err, "%s", out)
	out, err = exec.Command(program).Output()
	require.NoError(t, err)
	return string(out)
}

func TestGIDsThatRoutersCarryComeFirst(t *testing.T) {
	merit := func(gid string, v2 bool) int { return gidMerit(netip.MustParseAddr(gid), true, v2) }
	assert.IsDecreasing(t, []int{
		merit("::ffff:192.0.2.1", true), merit("2001:db8::1", true), merit("fe80::1", true), merit("::ffff:192.0.2.1", false), merit("::", true),
	})
	assert.Equal(t, bestGID, gidMerit(netip.MustParseAddr("fe80::1"), false, false), "InfiniBand's first GID")
}
