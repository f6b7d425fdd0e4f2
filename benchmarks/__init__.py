"""The same cases through monarch_rdma and through its peers' own packages. Run it with scripts/bench-peers."""
