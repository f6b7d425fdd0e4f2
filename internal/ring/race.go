//go:build race

package ring

import "syscall"

// What orders a ring's copies passes through another process, unseen by the race
// detector. It does take any write to a descriptor to come before any later read,
// so empty ones give a ring the order that a pipe has.
var null, _ = syscall.Open("/dev/null", syscall.O_RDWR|syscall.O_CLOEXEC, 0)

func raceAcquire() { _, _ = syscall.Read(null, nil) }
func raceRelease() { _, _ = syscall.Write(null, nil) }
