package policy

// Group returns the part of url that the group named by [Per.Group] matches, or nil.
// Of several groups with that name, it takes the first that took part in the match.
// It makes one small allocation, which package regexp has no way round.
func (r *Rule) Group(url []byte) []byte {
	if r.pattern == nil {
		return nil
	}
	bounds := r.pattern.FindSubmatchIndex(url)
	for i, name := range r.pattern.SubexpNames() {
		if name == r.Per.Group && bounds != nil && bounds[2*i] >= 0 {
			return url[bounds[2*i]:bounds[2*i+1]]
		}
	}
	return nil
}
