// Read_model reads some rows of one tensor of a model, all at one version, and prints them.
//
//	go run ./examples/read_model FILE KEY START STOP
//
// FILE holds the model's handle, as Python's StateDictBuffer.to_bytes gives it. The rows are
// those from START up to STOP, and only their bytes move, whichever ranks hold them.
// The first line printed is the version, and each one after it is a row.
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"monarch_rdma/pkg/rdma"
)

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	err := run(ctx, os.Args[1:], os.Stdout)
	cancel()
	if err != nil {
		fmt.Fprintln(os.Stderr, "read_model:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) (err error) {
	if len(args) != 4 {
		return errors.New("usage: read_model FILE KEY START STOP")
	}
	handle, fileErr := os.ReadFile(args[0])
	start, startErr := strconv.ParseInt(args[2], 10, 64)
	stop, stopErr := strconv.ParseInt(args[3], 10, 64)
	var settings rdma.Settings
	if err := errors.Join(fileErr, startErr, stopErr, settings.ApplyEnvironment(os.Getenv)); err != nil {
		return err
	}
	model, err := rdma.ParseModel(handle)
	if err != nil {
		return err
	}
	manager, err := rdma.NewManager(settings)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, manager.Close(context.Background())) }()

	rows, version, err := readRows(ctx, manager, model, args[1], start, stop)
	if err != nil {
		return err
	}
	text, err := format(rows)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(out, "version %d\n%s", version, text)
	return err
}

func readRows(ctx context.Context, manager *rdma.Manager, model rdma.Model, key string, start, stop int64) (rows rdma.Array, version int64, err error) {
	tensor, ok := model.Tensor(key)
	if !ok {
		return rows, 0, fmt.Errorf("the model has no tensor %q", key)
	}
	slice, err := tensor.Slice(0, start, stop)
	if err != nil {
		return rows, 0, err
	}
	size := slice.ItemSize()
	for _, n := range slice.Shape() {
		size *= n
	}
	// An array that says which box of the tensor it is gets only that box.
	rows = rdma.NewArray(make([]byte, size), slice.DType(), slice.ItemSize(), slice.Shape()...)
	rows.Whole, rows.Origin = tensor.Shape(), make([]int64, len(tensor.Shape()))
	rows.Origin[0] = start

	session, err := manager.OpenModel(model)
	if err != nil {
		return rows, 0, err
	}
	plan, err := session.PlanRead([]rdma.Named[rdma.Array]{{Key: key, Value: rows}}, rdma.PlanOptions{Partial: true})
	if err != nil {
		return rows, 0, err
	}
	defer plan.Release()
	version, err = plan.Run(ctx)
	return rows, version, err
}

var native = binary.NativeEndian

// decoders turn one element into a number.
var decoders = map[string]struct {
	size   int64
	decode func([]byte) any
}{
	"uint8":    {1, func(b []byte) any { return b[0] }},
	"int32":    {4, func(b []byte) any { return int32(native.Uint32(b)) }},
	"int64":    {8, func(b []byte) any { return int64(native.Uint64(b)) }},
	"bfloat16": {2, func(b []byte) any { return math.Float32frombits(uint32(native.Uint16(b)) << 16) }},
	"float32":  {4, func(b []byte) any { return math.Float32frombits(native.Uint32(b)) }},
	"float64":  {8, func(b []byte) any { return math.Float64frombits(native.Uint64(b)) }},
}

// format gives a line for each row, with its values apart by spaces.
func format(rows rdma.Array) (string, error) {
	decoder := decoders[rows.DType]
	if decoder.size != rows.Layout.ItemSize {
		return "", fmt.Errorf("this example cannot print %q", rows.DType)
	}
	var text strings.Builder
	rowSize := rows.Layout.Strides[0]
	for row := range rows.Layout.Shape[0] {
		var values []any
		for at := row * rowSize; at < (row+1)*rowSize; at += decoder.size {
			values = append(values, decoder.decode(rows.Data[at:]))
		}
		fmt.Fprintln(&text, values...)
	}
	return text.String(), nil
}
