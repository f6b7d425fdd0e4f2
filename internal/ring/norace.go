//go:build !race

package ring

func raceAcquire() {}
func raceRelease() {}
