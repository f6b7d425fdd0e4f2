package ibv

// #include "shim.h"
import "C"

import (
	"errors"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/panics"
)

// Event is something that a device has reported of its own accord.
type Event struct {
	Device *Device
	Port   int // zero unless the port's state or addresses have changed
	What   string
	Bad    bool // a port, a completion queue or the whole device has failed
}

// Breaks reports whether the event has left a queue pair without the port that it was made on.
func (e Event) Breaks(q *QueuePair) bool {
	return q.device == e.Device && (e.Bad || e.Port != 0) && !q.device.works(q.port)
}

// Watch has f called for each of the devices' events, by a thread that sleeps in between.
// stop returns once f is no longer called.
func Watch(devices []*Device, f func(Event)) (stop func(), err error) {
	wake, err := fd.Open(func() (int, error) { return unix.Eventfd(0, unix.EFD_CLOEXEC) })
	if err != nil {
		return nil, err
	}
	var open []*Device
	files := []unix.PollFd{{Fd: int32(wake), Events: unix.POLLIN}}
	for _, d := range devices {
		if d.retain() == nil {
			_ = unix.SetNonblock(int(d.context.async_fd), true)
			open, files = append(open, d), append(files, unix.PollFd{Fd: int32(d.context.async_fd), Events: unix.POLLIN})
		}
	}
	stopped := make(chan struct{})
	panics.Go(func() {
		defer close(stopped)
		for files[0].Revents == 0 {
			if _, err := unix.Poll(files, -1); errors.Is(err, unix.EINTR) {
				continue
			} else if err != nil {
				return
			}
			for i, d := range open {
				if file := &files[i+1]; file.Revents != 0 && !d.report(f) {
					file.Fd = -1
				}
			}
		}
	})
	return func() {
		_, _ = unix.Write(wake, []byte{1, 0, 0, 0, 0, 0, 0, 1}) // above zero in either byte order
		<-stopped
		fd.Close(wake)
		for _, d := range open {
			d.Close()
		}
	}, nil
}

// report passes on one event, and reports whether more may come.
func (d *Device) report(f func(Event)) bool {
	var event C.struct_ibv_async_event
	if result, errno := C.call_ibv_get_async_event(d.context, &event); result != 0 {
		return errors.Is(errno, unix.EAGAIN) || errors.Is(errno, unix.EINTR)
	}
	C.call_ibv_ack_async_event(&event) // destroying its queue pair would wait for this
	e := Event{Device: d, What: C.GoString(C.call_ibv_event_type_str(event.event_type))}
	switch event.event_type {
	case C.IBV_EVENT_CQ_ERR, C.IBV_EVENT_DEVICE_FATAL:
		e.Bad = true
	case C.IBV_EVENT_PORT_ERR:
		e.Port, e.Bad = int(event.port_num), true
	case C.IBV_EVENT_PORT_ACTIVE, C.IBV_EVENT_LID_CHANGE, C.IBV_EVENT_PKEY_CHANGE, C.IBV_EVENT_GID_CHANGE:
		e.Port = int(event.port_num)
	}
	f(e)
	return true
}
