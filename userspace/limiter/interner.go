package limiter

// An interner numbers the keys in use, so that an entry can refer to one
// without a pointer. A number is reused once its last reference is released.
type interner[K comparable] struct {
	numbers map[K]uint32
	keys    []K
	refs    []int
	free    []uint32
}

func (in *interner[K]) find(key K) (uint32, bool) {
	n, ok := in.numbers[key]
	return n, ok
}

// count returns the number of references to key.
func (in *interner[K]) count(key K) int {
	if n, ok := in.numbers[key]; ok {
		return in.refs[n]
	}
	return 0
}

func (in *interner[K]) acquire(key K) uint32 {
	n, ok := in.numbers[key]
	if !ok {
		if last := len(in.free) - 1; last >= 0 {
			n, in.free = in.free[last], in.free[:last]
			in.keys[n] = key
		} else {
			n = uint32(len(in.keys))
			in.keys, in.refs = append(in.keys, key), append(in.refs, 0)
		}
		if in.numbers == nil {
			in.numbers = make(map[K]uint32)
		}
		in.numbers[key] = n
	}
	in.refs[n]++
	return n
}

func (in *interner[K]) release(n uint32) {
	in.refs[n]--
	if in.refs[n] == 0 {
		var none K
		delete(in.numbers, in.keys[n])
		in.keys[n] = none
		in.free = append(in.free, n)
	}
}
