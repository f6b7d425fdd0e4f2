package bindings

import (
	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs"
)

// Devices returns, in JSON, a line for each RDMA port and each problem.
func Devices() (result string) {
	defer rescueText(&result)
	options := verbs.Options{GIDIndex: -1}
	if chosen := manager.Settings().GIDIndex; chosen != nil {
		options.GIDIndex = *chosen
	}
	host := verbs.NewHost(func() *verbs.Options { return &options })
	defer host.Close()
	return toJSON(append([]string{}, host.Describe()...))
}

// GPUs returns, in JSON, what the driver says of each, or why it says nothing.
func GPUs() (result string) {
	defer rescueText(&result)
	all, err := cuda.Describe()
	report := map[string]any{"devices": append([]cuda.Description{}, all...), "error": nil}
	if err != nil {
		report["error"] = err.Error()
	}
	return toJSON(report)
}

// Addresses returns, in JSON, those that a handle advertises.
func Addresses(handle int64) (result string) {
	defer rescueText(&result)
	var h wire.Handle
	if err := h.Parse(bytesObject(handle)); err != nil {
		return failText(err)
	}
	return toJSON(h.Owner.Addresses)
}
