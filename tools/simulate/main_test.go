package main

import (
	"bytes"
	"encoding/json"
	"io"
	"math"
	"strings"
	"testing"
)

func TestFlagsDescribeThePull(t *testing.T) {
	var out bytes.Buffer
	if err := run(strings.Fields("-json -replicas 2,8 -bytes 5e6 -mbit 10 -rtt 2ms"), &out); err != nil {
		t.Fatal(err)
	}
	var rows []row
	if err := json.Unmarshal(out.Bytes(), &rows); err != nil {
		t.Fatal(err)
	}
	if len(rows) != 2 || rows[1].Replicas != 8 || math.Abs(rows[1].T-4.002) > 1e-6 || rows[1].Time < 0.9 {
		t.Fatalf("%+v", rows)
	}
}

func TestBadFlagsAreRefused(t *testing.T) {
	for _, args := range []string{"-mbit 10", "-replicas x", "-replicas 0", "-replicas 2 -mbit 0", "-replicas 2 -rtt -1s"} {
		if run(strings.Fields(args), io.Discard) == nil {
			t.Errorf("%q was accepted", args)
		}
	}
}
