//go:build !amd64

package uncached

const quicker = false

func copyBlocks(to, from []byte) { copy(to, from) }
