//go:build !amd64

package uncached

const supported, quicker = false, false

func copyBlocks(to, from []byte) { copy(to, from) }
