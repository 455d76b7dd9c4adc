package policy

import "regexp"

// A groupPattern is a rule's pattern as it was written. The matcher's is trimmed, and may
// stop at the first match, so a search for a group can cost far more than finding the rule.
type groupPattern struct {
	*regexp.Regexp
	steps int
}

// A Span is a part of a URL. The zero value is empty.
type Span struct{ start, end int }

// In returns that part of url.
func (s Span) In(url []byte) []byte { return url[s.start:s.end] }

// Group returns the part of a short url that the group named by [Per.Group] matches, which
// may be empty. Of several groups with that name, it takes the first that took part in the
// match. It makes one small allocation, which package regexp has no way round.
func (r *Rule) Group(url []byte) []byte {
	if r.pattern == nil {
		return nil
	}
	return r.spanIn(r.pattern.FindSubmatchIndex(url)).In(url)
}

// GroupBriefly is to [Rule.Group] what [Policy.MatchBriefly] is to [Policy.Match].
func (r *Rule) GroupBriefly(url []byte, goOn func(work int) bool) (_ Span, done bool) {
	if r.pattern == nil {
		return Span{}, true
	}
	if !isOnePiece(url, r.pattern.steps) || !goOn(r.pattern.steps*len(url)) {
		return Span{}, false
	}
	return r.spanIn(r.pattern.FindSubmatchIndex(url)), true
}

// GroupInPieces is to [Rule.Group] what [Policy.MatchInPieces] is to [Policy.Match].
func (r *Rule) GroupInPieces(url []byte, goOn func() bool) (_ Span, done bool) {
	if r.pattern == nil || isOnePiece(url, r.pattern.steps) {
		return r.GroupBriefly(url, func(int) bool { return goOn() })
	}
	text := &pieces{rest: url, steps: r.pattern.steps, goOn: goOn}
	span := r.spanIn(r.pattern.FindReaderSubmatchIndex(text))
	return span, !text.cut
}

func (r *Rule) spanIn(bounds []int) Span {
	for i, name := range r.pattern.SubexpNames() {
		if name == r.Per.Group && bounds != nil && bounds[2*i] >= 0 {
			return Span{bounds[2*i], bounds[2*i+1]}
		}
	}
	return Span{}
}
