//go:build !amd64

package delta

func compare(list *offsets, old, updated *[page]byte, width int) int {
	return comparePlainly(list, old, updated, width)
}
