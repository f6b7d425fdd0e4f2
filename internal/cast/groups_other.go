//go:build !amd64

package cast

const hasVectors = false

var widenBFloat16Groups, narrowToBFloat16Groups, widenFloat16Groups, narrowToFloat16Groups func(dst, src []byte) int
