// Package huge gets transparent huge pages for memory that long transfers use. The kernel
// then pins, faults and looks up one page where it had 512.
//
// No memory is added by it: a huge page goes only where every small one is in use, or is about to be.
// All of it is advice, so a failure leaves the memory as it was.
package huge

import (
	"os"
	"strconv"
	"strings"
	"sync"
	"unsafe"
)

// pageSize is zero where the system has huge pages turned off. MADV_COLLAPSE would not heed that.
var pageSize = sync.OnceValue(func() uintptr {
	const settings = "/sys/kernel/mm/transparent_hugepage/"
	if strings.Contains(readText(settings+"enabled"), "[never]") {
		return 0
	}
	size, _ := strconv.Atoi(readText(settings + "hpage_pmd_size"))
	return uintptr(size)
})

// readText returns nothing for a file that cannot be read.
func readText(path string) string {
	text, _ := os.ReadFile(path)
	return strings.TrimSpace(string(text))
}

// MinSize is the shortest memory that is worth asking about.
const MinSize = 4 << 20

// Fits reports whether some memory is long enough for huge pages, and the system has them.
func Fits(b []byte) bool {
	start, end := pagesIn(b)
	return start < end
}

// pagesIn returns the bounds of the whole huge pages in b.
func pagesIn(b []byte) (start, end uintptr) {
	if len(b) < MinSize || pageSize() == 0 {
		return 0, 0
	}
	first, mask := uintptr(unsafe.Pointer(&b[0])), pageSize()-1
	return (first + mask) &^ mask, (first + uintptr(len(b))) &^ mask
}
