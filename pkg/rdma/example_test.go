package rdma_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"

	"monarch_rdma/pkg/rdma"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// newManager stands for a process: the examples work alike between two.
func newManager() (m *rdma.Manager, done func()) {
	m = must(rdma.NewManager(rdma.Settings{Host: "127.0.0.1", Logger: slog.New(slog.DiscardHandler)}))
	return m, func() { check(m.Close(context.Background())) }
}

func Example() {
	ctx := context.Background()
	owner, closeOwner := newManager()
	defer closeOwner()
	handle := must(must(owner.Expose([]byte("the weights"))).MarshalBinary()) // send it any way you like

	holder, closeHolder := newManager()
	defer closeHolder()
	buffer := must(rdma.ParseBuffer(handle))
	dst := make([]byte, buffer.Size())
	check(holder.Read(ctx, dst, buffer))
	fmt.Println(string(dst))

	check(holder.Drop(ctx, buffer))
	fmt.Println(errors.Is(holder.Read(ctx, dst, buffer), rdma.ErrDropped))
	// Output:
	// the weights
	// true
}

func ExampleAction_Signal() {
	ctx := context.Background()
	m, done := newManager()
	defer done()
	inbox := make([]byte, 5)
	buffer, landed := must(m.Expose(inbox)), must(m.NewSignal())

	send := m.NewAction()
	check(send.Write(buffer, []byte("hello")))
	check(send.Signal(landed, 1))
	must(send.Start(rdma.NoTimeout))

	fmt.Println(must(m.Wait(ctx, landed, 1)), string(inbox))
	// Output: 1 hello
}

func ExampleAction_FetchAdd() {
	m, done := newManager()
	defer done()
	counter, old := must(m.Expose(make([]byte, 8))), make([]byte, 8)

	claim := m.NewAction()
	check(claim.FetchAdd(counter, old, 10))
	for range 3 {
		check(claim.Run(context.Background()))
		fmt.Println(binary.NativeEndian.Uint64(old))
	}
	// Output:
	// 0
	// 10
	// 20
}

func ExampleAction_ReadTensor() {
	m, done := newManager()
	defer done()
	matrix, dst := must(m.Expose([]byte("abc"+"def"))), make([]byte, 6)

	transpose := m.NewAction()
	check(transpose.ReadTensor(
		dst, rdma.Layout{ItemSize: 1, Shape: []int64{3, 2}, Strides: []int64{2, 1}},
		matrix, rdma.Layout{ItemSize: 1, Shape: []int64{3, 2}, Strides: []int64{1, 3}}))
	check(transpose.Run(context.Background()))
	fmt.Println(string(dst))
	// Output: adbecf
}
