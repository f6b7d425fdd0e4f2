package rdma_test

import (
	"context"
	"fmt"
	"time"

	"monarch_rdma/pkg/rdma"
)

func ExampleTensor() {
	owner, closeOwner := newManager()
	defer closeOwner()
	matrix := must(owner.ExposeTensor(rdma.NewArray([]byte("abc"+"def"), "uint8", 1, 2, 3)))
	handle := must(matrix.MarshalBinary())

	holder, closeHolder := newManager()
	defer closeHolder()
	columns := must(must(rdma.ParseTensor(handle)).Slice(1, 1, 3))
	dst, read := make([]byte, 4), holder.NewAction()
	check(read.ReadArray(rdma.NewArray(dst, columns.DType(), columns.ItemSize(), columns.Shape()...), columns, nil))
	check(read.Run(context.Background()))
	fmt.Println(columns.Shape(), string(dst))
	// Output: [2 2] bcef
}

func ExampleAction_ReadArray() {
	m, done := newManager()
	defer done()
	pages := must(m.ExposeTensor(rdma.NewArray([]byte("aa"+"bb"+"cc"+"dd"), "uint8", 1, 4, 2)))

	dst, gather := make([]byte, 4), m.NewAction()
	check(gather.ReadArray(rdma.NewArray(dst, "uint8", 1, 2, 2), pages, &rdma.Indexes{Remote: []int64{-1, 1}}))
	check(gather.Run(context.Background()))
	fmt.Println(string(dst))
	// Output: ddbb
}

// A reader plans once, and each run of its plan gives one whole version.
func ExampleModel() {
	ctx := context.Background()
	trainer, closeTrainer := newManager()
	defer closeTrainer()
	weights := []byte("old")
	tensor := must(trainer.ExposeTensor(rdma.NewArray(weights, "uint8", 1, 3)))
	owner := must(trainer.ExposeModel([]rdma.Named[rdma.Tensor]{{Key: "w", Value: tensor}}, rdma.ModelOptions{}))
	handle := must(owner.Model().MarshalBinary())

	reader, closeReader := newManager()
	defer closeReader()
	session, dst := must(reader.OpenModel(must(rdma.ParseModel(handle)))), make([]byte, 3)
	plan := must(session.PlanRead([]rdma.Named[rdma.Array]{{Key: "w", Value: rdma.NewArray(dst, "uint8", 1, 3)}}, rdma.PlanOptions{}))
	defer plan.Release()
	version := must(plan.Run(ctx))
	fmt.Println(version, string(dst))

	update := must(owner.StartUpdateTo(100, time.Minute))
	check(update.Ready.Wait(ctx))
	update.Begin()
	copy(weights, "new")
	update.End(true)

	version = must(plan.Run(ctx))
	fmt.Println(version, string(dst))
	// Output:
	// 0 old
	// 100 new
}

// Two ranks each hold a row of a matrix, and a reader takes a column.
func ExampleMergeModels() {
	var ranks []rdma.Model
	for rank, row := range []string{"abc", "def"} {
		m, done := newManager()
		defer done()
		shard := rdma.NewArray([]byte(row), "uint8", 1, 1, 3)
		shard.Whole, shard.Origin = []int64{2, 3}, []int64{int64(rank), 0}
		tensors := []rdma.Named[rdma.Tensor]{{Key: "w", Value: must(m.ExposeTensor(shard))}}
		ranks = append(ranks, must(m.ExposeModel(tensors, rdma.ModelOptions{})).Model())
	}

	reader, done := newManager()
	defer done()
	column := rdma.NewArray(make([]byte, 2), "uint8", 1, 2, 1)
	column.Whole, column.Origin = []int64{2, 3}, []int64{0, 1}
	session := must(reader.OpenModel(must(rdma.MergeModels(ranks...))))
	plan := must(session.PlanRead([]rdma.Named[rdma.Array]{{Key: "w", Value: column}}, rdma.PlanOptions{}))
	defer plan.Release()
	must(plan.Run(context.Background()))
	fmt.Println(string(column.Data))
	// Output: be
}

// A handle that was given out earlier leads to wherever the tensors are now.
func ExampleModelOwner_SetTensors() {
	ctx := context.Background()
	m, done := newManager()
	defer done()
	expose := func(text string) []rdma.Named[rdma.Tensor] {
		return []rdma.Named[rdma.Tensor]{{Key: "w", Value: must(m.ExposeTensor(rdma.NewArray([]byte(text), "uint8", 1, 5)))}}
	}
	owner := must(m.ExposeModel(expose("first"), rdma.ModelOptions{}))
	session, dst := must(m.OpenModel(owner.Model())), make([]byte, 5)
	plan := must(session.PlanRead([]rdma.Named[rdma.Array]{{Key: "w", Value: rdma.NewArray(dst, "uint8", 1, 5)}}, rdma.PlanOptions{}))
	defer plan.Release()

	update := must(owner.StartUpdate(time.Minute))
	check(update.Ready.Wait(ctx))
	update.Begin()
	check(owner.SetTensors(expose("moved")))
	update.End(true)

	version := must(plan.Run(ctx))
	fmt.Println(version, string(dst))
	// Output: 1 moved
}
