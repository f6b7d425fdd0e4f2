// Package rdma lets one process read and write another's memory.
//
// The owner exposes a slice and gets a small [Buffer] handle, which travels to
// other processes by any means. Whoever holds it moves bytes by the best route
// that both have: straight between the two address spaces on one host, else by
// RDMA, else by TCP. There is no server, and handles are the same as those of
// the Python package monarch_rdma. So are the MONARCH_ variables, which
// [NewManager] obeys.
//
// Once a transfer has ended, well or badly, its local memory is never touched
// again. Once a drop has succeeded, neither is the buffer's.
package rdma
