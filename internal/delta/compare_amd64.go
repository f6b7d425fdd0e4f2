package delta

import "golang.org/x/sys/cpu"

var hasVectors = cpu.X86.HasAVX2 && cpu.X86.HasBMI1 && cpu.X86.HasPOPCNT

// compare is the quickest form of [comparePlainly].
func compare(list *offsets, old, updated *[page]byte, width int) int {
	if !hasVectors {
		return comparePlainly(list, old, updated, width)
	}
	return compareByVectors(list, old, updated, lowBits(width))
}

//go:noescape
func compareByVectors(list *offsets, old, updated *[page]byte, low uint64) (count int)
