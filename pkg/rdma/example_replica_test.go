package rdma_test

import (
	"context"
	"fmt"
	"time"

	"monarch_rdma/pkg/rdma"
)

// An engine fuses two of the trainer's tensors, and goes on using one version while it fetches the next.
func ExampleReplica() {
	ctx := context.Background()
	trainer, closeTrainer := newManager()
	defer closeTrainer()
	q, k := []byte("qq"), []byte("kk")
	owner := must(trainer.ExposeSnapshots(ctx, []rdma.Original{
		{Key: "q", Array: rdma.NewArray(q, "uint8", 1, 2)},
		{Key: "k", Array: rdma.NewArray(k, "uint8", 1, 2)},
	}, 2, rdma.ModelOptions{}))

	engine, closeEngine := newManager()
	defer closeEngine()
	fused := make([]byte, 4)
	into := func(offset int64) *rdma.LoadPart {
		to := rdma.Layout{Offset: offset, ItemSize: 1, Shape: []int64{2}, Strides: []int64{1}}
		return &rdma.LoadPart{Strides: []int64{1}, To: to, DType: "uint8"}
	}
	replica := must(must(engine.OpenModel(owner.Model())).NewReplica(rdma.ReplicaState{
		Arrays: []rdma.Named[rdma.Array]{{Key: "qk", Value: rdma.NewArray(fused, "uint8", 1, 4)}},
		Loader: func(rdma.Model) ([]rdma.Load, error) {
			return []rdma.Load{{Key: "q", Part: into(0)}, {Key: "k", Part: into(2)}}, nil
		},
	}, rdma.ReplicaOptions{}))
	defer func() { check(replica.Close(ctx)) }()
	version := must(replica.Pull(ctx, 0))
	fmt.Println("pulled", version, string(fused))

	update := must(owner.StartUpdate(time.Minute))
	check(update.Ready.Wait(ctx))
	update.Begin()
	copy(k, "KK")
	check(update.Commit(ctx))

	version = must(replica.Fetch(ctx, version+1))
	fmt.Println("fetched", version, string(fused))
	version = must(replica.Apply(ctx))
	fmt.Println("applied", version, string(fused))
	// Output:
	// pulled 0 qqkk
	// fetched 1 qqkk
	// applied 1 qqKK
}
