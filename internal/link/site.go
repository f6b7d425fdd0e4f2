package link

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"os"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/wire"
)

// Here returns this process's site. Without /proc it rests on the host's name.
func Here() wire.Site {
	identity, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		identity = []byte(hostname())
	}
	hash := fnv.New64a()
	_, _ = hash.Write(identity)
	var network unix.Stat_t
	_ = unix.Stat("/proc/thread-self/ns/net", &network)
	return wire.Site{Host: hash.Sum64(), Network: network.Ino}
}

func hostname() string {
	name, _ := os.Hostname()
	return name
}

// unixAddress is abstract, so it needs no directory and vanishes with its owner.
func unixAddress(instance wire.Instance) sock.Address {
	return sock.Address{Name: fmt.Sprintf("monarch_rdma/%x", instance.Alias())}
}

func unixSocketExists(instance wire.Instance) bool {
	s, err := sock.Dial(context.Background(), unixAddress(instance))
	if err == nil {
		s.Close()
	}
	return !errors.Is(err, unix.ECONNREFUSED)
}
