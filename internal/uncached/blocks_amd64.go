package uncached

import "golang.org/x/sys/cpu"

// supported reports whether this processor can run copyBlocks.
var supported = cpu.X86.HasAVX2

// On AMD's processors, the built-in copy already outruns the C library's.
var quicker = supported && isIntel()

func isIntel() bool

// copyBlocks takes one or more whole blocks, and to has to start a line.
//
//go:noescape
func copyBlocks(to, from []byte)
