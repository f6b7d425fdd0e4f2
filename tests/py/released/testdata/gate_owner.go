// Command gate_owner prints the handle of a version counter in hex, and serves it until its input ends.
package main

import (
	"fmt"
	"io"
	"log"
	"os"

	"monarch_rdma/pkg/rdma"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	manager := must(rdma.NewManager(rdma.Settings{Host: "127.0.0.1"}))
	fmt.Printf("%x\n", must(must(manager.NewVersions()).MarshalBinary()))
	must(io.ReadAll(os.Stdin))
}
