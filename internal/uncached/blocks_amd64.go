package uncached

import "golang.org/x/sys/cpu"

// On AMD's processors, the built-in copy already outruns the C library's.
var quicker = cpu.X86.HasAVX2 && isIntel()

func isIntel() bool

// copyBlocks takes one or more whole blocks, and to has to start a line.
//
//go:noescape
func copyBlocks(to, from []byte)
