//go:build race

package racehint

import "syscall"

// The detector takes any write through package syscall to come before any later read.
var null, _ = syscall.Open("/dev/null", syscall.O_RDWR|syscall.O_CLOEXEC, 0)

// Sending comes before anything is passed to another process.
func Sending() { _, _ = syscall.Write(null, nil) }

// Received comes after something has come from one.
func Received() { _, _ = syscall.Read(null, nil) }
