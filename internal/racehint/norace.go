//go:build !race

// Package racehint shows the race detector what is ordered by way of another process.
// Package net gets that for free, and our own sockets and rings do not.
package racehint

// Sending comes before anything is passed to another process.
func Sending() {}

// Received comes after something has come from one.
func Received() {}
