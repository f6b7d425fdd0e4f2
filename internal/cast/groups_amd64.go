package cast

import "golang.org/x/sys/cpu"

var hasVectors = cpu.X86.HasAVX2 && hasF16C()

func hasF16C() bool

//go:noescape
func widenBFloat16Groups(dst, src []byte) int

//go:noescape
func narrowToBFloat16Groups(dst, src []byte) int

//go:noescape
func widenFloat16Groups(dst, src []byte) int

//go:noescape
func narrowToFloat16Groups(dst, src []byte) int
