package simulator

import (
	"fmt"
	"time"
)

// Scenario is a named set of pulls, which is judged by the worst of them.
type Scenario struct {
	Name    string
	Configs []Config
	Target  float64 // the most time, in T; 0 if there is none
}

// Ethernet is replicas on hosts of their own, whose model takes 2 s to read. It
// assumes a round trip of 0.5 ms, which includes waking each process, and one
// core that hashes at 5 GB/s.
func Ethernet(replicas int, bitsPerSecond float64) Config {
	return Config{
		Replicas: replicas, PerHost: 1, Layouts: 1, Bytes: int64(2 * bitsPerSecond / 8),
		Rate: bitsPerSecond / 8, RoundTrip: 500 * time.Microsecond, HashRate: 5e9, MemoryRate: 8e9,
		MessageTime: 20 * time.Microsecond, Spread: 10 * time.Millisecond,
	}
}

// Cluster is replicas of a 140 GB model on 400 Gbit/s. It assumes a round trip of
// 0.1 ms, and that each host hashes at 80 GB/s, which takes eight cores or more.
// A host that hashes more slowly than its link sets the time by that rate instead.
func Cluster(replicas int) Config {
	c := Ethernet(replicas, 400e9)
	c.Bytes, c.RoundTrip, c.HashRate, c.MemoryRate = 140e9, 100*time.Microsecond, 80e9, 100e9
	return c
}

// Faulty is c with one fault: for the busiest sender, or in turn for each replica.
// Each comes both in a first pull and in a later one.
func Faulty(c Config, harm Harm, at time.Duration, each bool) (configs []Config) {
	first, end := Busiest, Busiest+1
	if each {
		first, end = 0, c.Replicas
	}
	for victim := first; victim < end; victim++ {
		c.Faults = []Fault{{Harm: harm, Victim: victim, At: at}}
		configs = append(configs, coldAndWarm(c)...)
	}
	return configs
}

func coldAndWarm(c Config) []Config {
	warm := c
	warm.Warm = true
	return []Config{c, warm}
}

// Small is the scenarios of up to 32 replicas on slow links.
func Small() []Scenario {
	eight := Ethernet(8, 200e6)
	all := []Scenario{
		{"8 replicas, 200 Mbit/s", coldAndWarm(eight), 1.15},
		{"32 replicas, 50 Mbit/s", coldAndWarm(Ethernet(32, 50e6)), 1.2},
	}
	half := eight.T() / 2
	for _, f := range []struct {
		name   string
		harm   Harm
		at     time.Duration
		target float64
	}{
		{"killed halfway", Kill, half, 1.25},
		{"frozen halfway", Freeze, half, 1.15 + 1/eight.T().Seconds()},
		{"slow halfway", Slow, half, 1.4},
		{"slow to send halfway", SlowUp, half, 1.4},
		{"slow to receive halfway", SlowDown, half, 1.4},
		{"slow from the start", Slow, 0, 1.4},
	} {
		if f.at > 0 {
			all = append(all, Scenario{"8, the busiest " + f.name, Faulty(eight, f.harm, f.at, false), f.target})
		}
		all = append(all, Scenario{"8, any one " + f.name, Faulty(eight, f.harm, f.at, true), f.target})
	}
	hosts, layouts, deltas := Ethernet(32, 200e6), eight, eight
	hosts.PerHost, layouts.Layouts, deltas.Patches = 4, 4, 0.017
	both := hosts
	both.Layouts = 4
	return append(all,
		Scenario{"32, 4 to a host", coldAndWarm(hosts), 1.15},
		Scenario{"8, of 4 layouts", coldAndWarm(layouts), 0},
		Scenario{"32, 4 layouts on each host", coldAndWarm(both), 0},
		Scenario{"8, deltas of 1.7%", coldAndWarm(deltas), 0.1},
	)
}

// Large is the scenarios on a Cluster. The second takes about a minute to run.
func Large() (all []Scenario) {
	for _, replicas := range []int{32, 1000} {
		all = append(all, Scenario{fmt.Sprintf("%d replicas, 140 GB, 400 Gbit/s", replicas), []Config{Cluster(replicas)}, 1.5})
	}
	return all
}

// Worst runs every pull with a seed, and returns the worst of each figure.
func (s Scenario) Worst(seed uint64) (worst Result, err error) {
	for _, c := range s.Configs {
		c.Seed = seed
		r, err := Run(c)
		if err != nil {
			return Result{}, fmt.Errorf("%s: %w", s.Name, err)
		}
		worst = Result{
			T: r.T, Time: max(worst.Time, r.Time), Copies: max(worst.Copies, r.Copies), Messages: max(worst.Messages, r.Messages),
			Control: max(worst.Control, r.Control), GaveUp: max(worst.GaveUp, r.GaveUp),
		}
	}
	return worst, nil
}
