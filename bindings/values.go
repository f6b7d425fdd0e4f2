package bindings

import (
	"encoding/json"
	"strconv"
	"unsafe"
)

// memory is Python's, and stays valid for as long as Go has a use for it.
func memory(address, size int64) []byte { return array[byte](address, size) }

var bytesSizeAt, bytesDataAt int64

// DescribeBytes says where this interpreter keeps a bytes object's size and contents.
func DescribeBytes(sizeAt, dataAt int64) int64 {
	bytesSizeAt, bytesDataAt = sizeAt, dataAt
	return 0
}

// bytesObject returns the contents of the bytes object with that id.
func bytesObject(id int64) []byte { return memory(id+bytesDataAt, array[int64](id+bytesSizeAt, 1)[0]) }

func array[T any](address, count int64) []T {
	if count == 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Add(nil, address)), count)
}

func flag(b bool) int64 {
	if b {
		return 1
	}
	return 0
}

func decimal(n int64) string { return strconv.FormatInt(n, 10) }

// toJSON also makes any text safe for gopy: valid UTF-8 with no NUL.
func toJSON(value any) string {
	encoded, _ := json.Marshal(value) // plain data cannot fail
	return string(encoded)
}
