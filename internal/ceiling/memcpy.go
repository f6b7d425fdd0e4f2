package ceiling

// #include <string.h>
import "C"

import (
	"time"
	"unsafe"
)

// Memcpy times one call of the C library's memcpy a lane.
func Memcpy(dst, src []byte, lanes int) (time.Duration, error) {
	return inLanes(lanes, len(dst), func(_, from, to int) error {
		C.memcpy(unsafe.Pointer(&dst[from]), unsafe.Pointer(&src[from]), C.size_t(to-from))
		return nil
	})
}
