package policy

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func withPatterns(t testing.TB, patterns ...string) *Policy {
	t.Helper()
	return mustParse(t, "", patternsPolicy(patterns))
}

func patternsPolicy(patterns []string) string {
	var text strings.Builder
	text.WriteString("cgroup: /a\nrules:\n")
	for _, pattern := range patterns {
		fmt.Fprintf(&text, "- {matches: '%s', ttl: 1, budget: %s}\n", pattern, someBudget)
	}
	return text.String()
}

// checkMatch holds Match to what running each pattern in turn gives.
func checkMatch(t rapid.TB, p *Policy, url []byte) {
	t.Helper()
	var want *Rule
	for i := range p.Rules {
		if regexp.MustCompile(p.Rules[i].Matches).Match(url) {
			want = &p.Rules[i]
			break
		}
	}
	if got := p.Match(url); got != want {
		t.Fatalf("%q met %+v, want %+v", url, got, want)
	}
}

var words = []string{"api", "API", "task", "ta\u017f\u212a", "v1/", "/", "é", "ab", "abc", "abd", "@`"}

func patternGen(depth int) *rapid.Generator[string] {
	atom := rapid.SampledFrom(append([]string{".*", ".", "^", "$", `\b`, `\d+`, "[a-c]", `\x{FFFD}`, "(?i)", ""}, words...))
	if depth == 0 {
		return atom
	}
	sub := patternGen(depth - 1)
	return rapid.OneOf(atom, rapid.Custom(func(t *rapid.T) string {
		form := rapid.SampledFrom([]string{"%s%s", "%s%s", "%s|%s", "(%s|%s)", "(?i:%s)%s", "(%s)*%s", "%s(%s)*", "(%s)?%s", "(%s)+%s", "(%s){0,2}%s", "(%s){2}%s"})
		return fmt.Sprintf(form.Draw(t, "form"), sub.Draw(t, "left"), sub.Draw(t, "right"))
	}))
}

func TestMatchAgreesWithRegexp(t *testing.T) {
	patterns := rapid.SliceOfN(patternGen(4), 1, 4)
	pieces := rapid.SliceOfN(rapid.SampledFrom(append([]string{"7", "\xff", "\n"}, words...)), 0, 8)
	rapid.Check(t, func(t *rapid.T) {
		p, err := Parse("", []byte(patternsPolicy(patterns.Draw(t, "patterns"))))
		if err != nil {
			t.Fatal(err)
		}
		for range 30 {
			checkMatch(t, p, []byte(strings.Join(pieces.Draw(t, "url"), "")))
		}
	})
}

func TestMatchIgnoresCaseAsRegexpDoes(t *testing.T) {
	p := withPatterns(t, "(?i)/task")
	for _, url := range []string{"/task", "/TASK", "/ta\u017f\u212a"} {
		if p.Match([]byte(url)) == nil {
			t.Errorf("%q is not matched", url)
		}
	}
}

func hundredPatterns(form string) []string {
	patterns := make([]string, 100)
	for i := range patterns {
		patterns[i] = fmt.Sprintf(form, i)
	}
	return patterns
}

const lastURL = "http://service-99.example.com/functions/v1/name99/orders?id=12345"

func BenchmarkMatch(b *testing.B) {
	for name, patterns := range map[string][]string{
		"everything":   {".*"},
		"one host":     {`^https?://service-99\.example\.com/`},
		"100 hosts":    hundredPatterns(`^https?://service-%d\.example\.com/`),
		"100 paths":    hundredPatterns(`.*/functions/v\d+/name%d/.*`),
		"100 any case": hundredPatterns(`(?i)/NAME%d/(orders|users)`),
	} {
		b.Run(name, func(b *testing.B) {
			p, url := withPatterns(b, patterns...), []byte(lastURL)
			for b.Loop() {
				if p.Match(url) != &p.Rules[len(p.Rules)-1] {
					b.Fatal("the last rule did not match")
				}
			}
		})
	}
}
