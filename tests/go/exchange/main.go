// Command exchange is the Go half of a test in tests/py. It reads a handle in
// hex, writes that buffer's bytes back reversed, and answers with a handle of its
// own to the original bytes. Once that is dropped, it prints what they became.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"time"

	"monarch_rdma/pkg/rdma"
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	var settings rdma.Settings
	must(settings.ApplyEnvironment(os.Getenv))
	m, err := rdma.NewManager(settings)
	must(err)

	var handle []byte
	_, err = fmt.Scanf("%x\n", &handle)
	must(err)
	theirs, err := rdma.ParseBuffer(handle)
	must(err)
	data := make([]byte, theirs.Size())
	must(m.Read(ctx, data, theirs))
	reversed := slices.Clone(data)
	slices.Reverse(reversed)
	must(m.Write(ctx, theirs, reversed))

	ours, err := m.Expose(data, rdma.OnRelease(func(uint64) { cancel() }))
	must(err)
	handle, err = ours.MarshalBinary()
	must(err)
	route, err := m.Transport(ctx, theirs)
	must(err)
	fmt.Printf("%s %x\n", route, handle)
	<-ctx.Done()
	fmt.Printf("%x\n", data)
}
