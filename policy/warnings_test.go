package policy

import (
	"strings"
	"testing"
)

func TestWarnings(t *testing.T) {
	const hidden, perConnection, noURL = "only match inside HTTPS", "each connection once", "matches no URL"
	for _, c := range []struct{ pattern, inspect, says string }{
		{`.*`, "", ""},
		{`/functions/v1/`, "", ""},
		{`^https?://api\.example\.com/v1`, "", ""},
		{`redirect=https://`, "", ""},
		{`\.json$`, "", ""},
		{`^https://api\.example\.com/v1`, "", hidden},
		{`.*https://api\.example\.com/v1:batch`, "", hidden},
		{`^https://api\.example\.com/v1`, "other.example.com", hidden},
		{`^https://example\.com/v1`, "'*.example.com'", hidden},
		{`^https://api\.example\.com/v1:batch`, "api.example.com", ""},
		{`(?i)^https://API\.example\.com:8443/v1`, "'*.example.com'", ""},
		{`^https://\[fd00::1\]/v1`, "'fd00::1'", ""},
		{`^https://api\.example\.com/`, "", perConnection},
		{`^https://api\.example\.com/$`, "", perConnection},
		{`^/api`, "", noURL},
		{`^api\.example\.com`, "", noURL},
		{`^http://API/`, "", noURL},
		{`^http://[a-z]+$`, "", noURL},
	} {
		p := mustParse(t, "p.yaml", patternsPolicy([]string{c.pattern})+"tls: {inspect: ["+c.inspect+"]}")
		got := p.Warnings()
		if c.says == "" && len(got) > 0 || c.says != "" && (len(got) != 1 || got[0].Line != 3 || !strings.Contains(got[0].Message, c.says)) {
			t.Errorf("%s, inspecting [%s]: got %v, want %q", c.pattern, c.inspect, got, c.says)
		}
	}
}

func TestWarnsOfARuleBehindACatchAll(t *testing.T) {
	got := withPatterns(t, "/a", ".*", "/b").Warnings()
	if len(got) != 1 || got[0].Line != 5 || !strings.Contains(got[0].Message, "line 4 matches first") {
		t.Errorf("got %v", got)
	}
}
