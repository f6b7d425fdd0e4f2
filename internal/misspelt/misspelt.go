// Package misspelt says what is wrong with the name of a setting, or of its variable.
package misspelt

import (
	"fmt"
	"slices"
	"strings"
)

const (
	prefix        = "MONARCH_RDMA_"
	debugVariable = "MONARCH_DEBUG_RDMA"
)

// Variable returns the name of a setting's variable.
func Variable(setting string) string { return "MONARCH_" + strings.ToUpper(setting) }

// Setting explains a name that is not one of the known settings.
func Setting(name string, known []string) string {
	return fmt.Sprintf("unknown setting %q; did you mean '%s'?", name, nearest(name, known))
}

// Variables returns a warning for each name that looks like the variable of a setting, but is not.
func Variables(names, settings []string) (warnings []string) {
	known := []string{debugVariable}
	for _, setting := range settings {
		known = append(known, Variable(setting))
	}
	for _, name := range slices.Sorted(slices.Values(names)) {
		if strings.HasPrefix(strings.ToUpper(name), prefix) && !slices.Contains(known, name) {
			warnings = append(warnings, fmt.Sprintf("%s is not a known variable, and has no effect; did you mean %s?", name, nearest(name, known)))
		}
	}
	return warnings
}

// nearest returns the known name that has the largest share of letters in common, in order.
func nearest(name string, known []string) (best string) {
	distinctive := strings.NewReplacer("monarch_", "", "rdma_", "", "_rdma", "")
	name = distinctive.Replace(strings.ToLower(name))
	highest := -1.0
	for _, candidate := range known {
		other := distinctive.Replace(strings.ToLower(candidate))
		if share := float64(commonLength(name, other)) / float64(len(name)+len(other)); share > highest {
			best, highest = candidate, share
		}
	}
	return best
}

// commonLength returns the length of the longest common subsequence.
func commonLength(a, b string) int {
	row := make([]int, len(b)+1)
	for i := range len(a) {
		diagonal := 0
		for j := range len(b) {
			above := row[j+1]
			if a[i] == b[j] {
				row[j+1] = diagonal + 1
			} else {
				row[j+1] = max(above, row[j])
			}
			diagonal = above
		}
	}
	return row[len(b)]
}
