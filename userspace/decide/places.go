package decide

// maxPipelined bounds the places of one connection. Further calls on it keep none.
const maxPipelined = 1024

// Places holds the places of one HTTP/1 connection's calls, which are answered in
// order. The zero value is empty. A copy takes the places over from the original.
type Places struct {
	calls  uint64        // how many have been added
	oldest numberedPlace // apart, so that a client that does not pipeline costs no allocation
	later  []numberedPlace
}

type numberedPlace struct {
	Place
	call uint64
}

// Add must be called for each call that is sent on, even if its place is zero.
func (p *Places) Add(place Place) {
	p.calls++
	switch {
	case place == Place{}:
	case p.Len() == 0:
		p.oldest = numberedPlace{place, p.calls}
	case p.Len() < maxPipelined:
		p.later = append(p.later, numberedPlace{place, p.calls})
	default:
		place.Return()
	}
}

// Len returns how many places are held.
func (p *Places) Len() int {
	if p.oldest.line == nil {
		return 0
	}
	return 1 + len(p.later)
}

// KeepNewest returns the places of all calls but the last n.
func (p *Places) KeepNewest(n uint64) {
	for p.Len() > 0 && p.calls-p.oldest.call >= n {
		p.oldest.Return()
		p.oldest = numberedPlace{}
		if len(p.later) > 0 {
			p.oldest, p.later = p.later[0], p.later[1:]
		}
	}
}

// ReturnAll returns every place.
func (p *Places) ReturnAll() { p.KeepNewest(0) }

// Take moves the places out of p.
func (p *Places) Take() Places {
	taken := *p
	*p = Places{}
	return taken
}
