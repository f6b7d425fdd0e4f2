// Package uncached copies to memory that will not be read soon. An ordinary store
// first reads its line, which for a long transfer is a third of all the traffic.
package uncached

import "unsafe"

const (
	line = 64
	// A block is four pages, which are copied side by side: the prefetcher follows one stream in each.
	block = 4 * 4096
)

// Copy is the built-in copy for slices that do not overlap. If they are part of a long
// transfer, it stores past the cache where that is quicker.
func Copy(to, from []byte, long bool) int {
	if !long || !quicker {
		return copy(to, from)
	}
	return copyPastCache(to, from)
}

// copyPastCache needs a processor that is supported.
func copyPastCache(to, from []byte) int {
	size := min(len(to), len(from))
	if size < block+line {
		return copy(to, from)
	}
	head := int(-uintptr(unsafe.Pointer(&to[0])) % line)
	tail := size - (size-head)%block
	copy(to[:head], from)
	copyBlocks(to[head:tail], from[head:tail])
	copy(to[tail:], from[tail:])
	return size
}
