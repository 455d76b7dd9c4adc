package limiter

import (
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// chunkLen is the number of elements that an array maps or unmaps at a time.
const chunkLen = 1 << 13

// An array is a growable array outside the Go heap. T must hold no pointers.
//
// On the heap, a full table would raise the collector's goal by its own size,
// and so cost twice its memory; and it would be given back only when the
// runtime chose. Growth never copies.
type array[T any] struct {
	chunks []*[chunkLen]T
}

func newArray[T any]() *array[T] {
	a := new(array[T])
	runtime.SetFinalizer(a, func(a *array[T]) {
		for len(a.chunks) > 0 {
			a.unmapLast()
		}
	})
	return a
}

// at returns element i. The pointer does not keep the array alive.
func (a *array[T]) at(i uint32) *T {
	return &a.chunks[i/chunkLen][i%chunkLen]
}

// reach makes element i exist, and reports false if the kernel has no memory.
func (a *array[T]) reach(i uint32) bool {
	for int(i/chunkLen) >= len(a.chunks) {
		p, err := unix.MmapPtr(-1, 0, nil, unsafe.Sizeof(*a.chunks[0]),
			unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			return false
		}
		a.chunks = append(a.chunks, (*[chunkLen]T)(p))
	}
	return true
}

// trim gives back one chunk past element i, and reports whether there was one.
func (a *array[T]) trim(i uint32) bool {
	if int(i/chunkLen) >= len(a.chunks)-1 {
		return false
	}
	a.unmapLast()
	return true
}

func (a *array[T]) unmapLast() {
	last := a.chunks[len(a.chunks)-1]
	a.chunks = a.chunks[:len(a.chunks)-1]
	_ = unix.MunmapPtr(unsafe.Pointer(last), unsafe.Sizeof(*last)) // fails only for a bad range
}
