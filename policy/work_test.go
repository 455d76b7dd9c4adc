package policy

import (
	"strings"
	"testing"
)

func TestALongURLMeetsTheSameRuleInPieces(t *testing.T) {
	p := withPatterns(t, `^https://`, `[a-z]{1,8}1$`, `/v2/.*\bend\b`, `é{2}`, `[a-z]{1,8}$`)
	long := "http://api/" + strings.Repeat("a", 60_000)
	for tail, want := range map[string]*Rule{
		"1": &p.Rules[1], "/v2/the/end/": &p.Rules[2], "éé": &p.Rules[3], "": &p.Rules[4], "/https://\xff": nil,
	} {
		url, pieces := []byte(long+tail), 0
		if got, done := p.MatchInPieces(url, func() bool { pieces++; return true }); got != want || !done || pieces < 10 {
			t.Errorf("%q: got %v in %d pieces, done: %v", tail, got, pieces, done)
		}
		// The end of a piece must not pass for the end of the URL.
		for _, allowed := range []int{0, 1, 5, pieces - 1} {
			if got, done := p.MatchInPieces(url, func() bool { allowed--; return allowed >= 0 }); got != nil || done {
				t.Errorf("%q: got %v although it was cut short, done: %v", tail, got, done)
			}
		}
		if _, done := p.MatchBriefly(url, func(int) bool { return true }); done {
			t.Errorf("%q was matched in one piece", tail)
		}
	}
}

func TestALongURLHasTheSameGroupInPieces(t *testing.T) {
	rule := &mustParse(t, "", "cgroup: /a\nrules: [{matches: '.*/(?P<name>[0-9]+)', ttl: 1, per: {group: name}, budget: "+someBudget+"}]").Rules[0]
	url, pieces := []byte("http://api/1/é\xff"+strings.Repeat("a", 60_000)+"/42"), 0
	if span, done := rule.GroupInPieces(url, func() bool { pieces++; return true }); string(span.In(url)) != "42" || !done || pieces < 10 {
		t.Errorf("got %q in %d pieces, done: %v", span.In(url), pieces, done)
	}
	if _, done := rule.GroupInPieces(url, func() bool { return false }); done {
		t.Error("it was done although it was cut short")
	}
	if _, done := rule.GroupBriefly(url, func(int) bool { return true }); done {
		t.Error("it was searched in one piece")
	}
}
