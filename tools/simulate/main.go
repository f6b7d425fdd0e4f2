// Simulate prints what the sharing of a model between replicas costs, in simulated
// time. With no flags it runs the standard scenarios. With -replicas it runs one
// pull for each count, on the network that the other flags describe:
//
//	go run ./tools/simulate -json -replicas 8,32 -bytes 48e6 -mbit 190 -rtt 500us
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"reflect"
	"strconv"
	"strings"
	"text/tabwriter"

	"monarch_rdma/internal/simulator"
)

type row struct {
	Name     string  `json:"name"`
	Replicas int     `json:"replicas"`
	Target   float64 `json:"target,omitempty"`
	simulator.Result
	Bytes     int64   `json:"bytes"`
	Mbit      float64 `json:"mbit"`
	RoundTrip float64 `json:"rtt_seconds"`
	HashRate  float64 `json:"hash_bytes_per_second"`
}

func main() {
	if err := run(os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "simulate:", err)
		os.Exit(1)
	}
}

func run(args []string, out io.Writer) error {
	c := simulator.Ethernet(1, 200e6)
	flags := flag.NewFlagSet("simulate", flag.ExitOnError)
	asJSON := flags.Bool("json", false, "print JSON")
	seed := flags.Uint64("seed", 1, "the seed of every pull")
	small := flags.Bool("small", false, "leave out the standard scenarios on 400 Gbit/s, which are slow to run")
	counts := flags.String("replicas", "", "counts of replicas, such as 8,32, to run instead of the standard scenarios")
	size := flags.Float64("bytes", float64(c.Bytes), "the size of a replica")
	mbit := flags.Float64("mbit", c.Rate*8/1e6, "the payload that each link carries, in Mbit/s")
	flags.DurationVar(&c.RoundTrip, "rtt", c.RoundTrip, "the round trip between two processes")
	flags.Float64Var(&c.HashRate, "hash", c.HashRate, "the bytes that a host hashes in a second")
	flags.DurationVar(&c.Spread, "spread", c.Spread, "the time within which the replicas start")
	flags.IntVar(&c.PerHost, "per-host", c.PerHost, "replicas on each host")
	flags.IntVar(&c.Layouts, "layouts", c.Layouts, "different layouts")
	flags.Float64Var(&c.Patches, "patches", 0, "send deltas of this share of the model")
	flags.BoolVar(&c.Warm, "warm", false, "measure the second pull, not the first")
	if err := flags.Parse(args); err != nil {
		return err
	}
	c.Bytes, c.Rate = int64(*size), *mbit*1e6/8

	scenarios, err := choose(c, *counts, *small)
	if err != nil {
		return err
	}
	var rows []row
	for _, s := range scenarios {
		result, err := s.Worst(*seed)
		if err != nil {
			return err
		}
		c := s.Configs[0]
		rows = append(rows, row{s.Name, c.Replicas, s.Target, result, c.Bytes, c.Rate * 8 / 1e6, c.RoundTrip.Seconds(), c.HashRate})
	}
	if *asJSON {
		return json.NewEncoder(out).Encode(rows)
	}
	return table(rows, out)
}

func choose(c simulator.Config, counts string, small bool) (scenarios []simulator.Scenario, err error) {
	switch {
	case counts == "" && !reflect.DeepEqual(c, simulator.Ethernet(1, 200e6)):
		return nil, errors.New("the flags that describe a pull need -replicas")
	case counts == "" && small:
		return simulator.Small(), nil
	case counts == "":
		return append(simulator.Small(), simulator.Large()...), nil
	}
	for count := range strings.SplitSeq(counts, ",") {
		if c.Replicas, err = strconv.Atoi(count); err != nil {
			return nil, fmt.Errorf("-replicas: %q is not a number", count)
		}
		scenarios = append(scenarios, simulator.Scenario{Name: count + " replicas", Configs: []simulator.Config{c}})
	}
	return scenarios, nil
}

func table(rows []row, out io.Writer) error {
	lines := []string{"simulated\tT (s)\ttime (T)\ttarget\tcopies\tmessages\tcontrol\tgave up\tRTT (ms)\thash (GB/s)"}
	for _, r := range rows {
		target := "-"
		if r.Target > 0 {
			target = fmt.Sprintf("%.2f", r.Target)
		}
		lines = append(lines, fmt.Sprintf("%s\t%.2f\t%.3f\t%s\t%.3f\t%.0f\t%.0f\t%d\t%g\t%g",
			r.Name, r.T, r.Time, target, r.Copies, r.Messages, r.Control, r.GaveUp, r.RoundTrip*1e3, r.HashRate/1e9))
	}
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if _, err := fmt.Fprintln(w, strings.Join(lines, "\n")); err != nil {
		return err
	}
	return w.Flush()
}
