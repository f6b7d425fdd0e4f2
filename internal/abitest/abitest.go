// Package abitest compares a package's own declarations of a C library, in abi.h, with the real headers.
package abitest

import (
	"fmt"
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
	constantLine = regexp.MustCompile(`^  ([A-Z]\w+) =`)
	structLine   = regexp.MustCompile(`^(struct \w+) \{( // stops early)?`)
	memberLine   = regexp.MustCompile(`^  .*?(?:\(\*(\w+)\)\(.*\)|(\w+)(?:\[\d+\])?);(?: // as (\S+))?$`)
)

// Need skips a test if some C does not compile, unless skips are failures.
func Need(t *testing.T, source, missing string) {
	cc := exec.Command("cc", "-fsyntax-only", "-x", "c", "-")
	if cc.Stdin = strings.NewReader(source); cc.Run() != nil && os.Getenv("RDMA_TEST_NO_SKIPS") == "" {
		t.Skip(missing)
	}
}

// Compare compiles one program against abi.h, and one that starts with theirs. Each
// prints every constant, offset and size that abi.h declares. It returns their number.
func Compare(t *testing.T, theirs string, flags ...string) int {
	header, err := os.ReadFile("abi.h")
	require.NoError(t, err)
	var ourBody, theirBody strings.Builder
	show := func(our, their string) {
		fmt.Fprintf(&ourBody, "printf(\"%s = %%ld\\n\", (long)(%s));\n", our, our)
		fmt.Fprintf(&theirBody, "printf(\"%s = %%ld\\n\", (long)(%s));\n", our, their)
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
	want, got := run(t, theirs, theirBody.String(), flags...), run(t, `#include "abi.h"`, ourBody.String())
	require.Len(t, got, len(want))
	for i := range want {
		assert.Equal(t, want[i], got[i])
	}
	return len(want)
}

func run(t *testing.T, top, body string, flags ...string) []string {
	program := filepath.Join(t.TempDir(), "program")
	cc := exec.Command("cc", append([]string{"-I.", "-o", program, "-x", "c", "-"}, flags...)...)
	cc.Stdin = strings.NewReader("#include <stddef.h>\n#include <stdio.h>\n" + top + "\nint main(void) {\n" + body + "}\n")
	out, err := cc.CombinedOutput()
	require.NoError(t, err, "%s", out)
	out, err = exec.Command(program).Output()
	require.NoError(t, err)
	return strings.Split(string(out), "\n")
}
