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
		{`^http://billing:80/pay`, "", "default port"},
		{`^https://api\.example\.com:443/`, "api.example.com", "default port"},
		{`^http://billing:(80|8080)/|^http://a:8080/|^http://b:443/`, "", ""},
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

func TestWarnsOfAnExemptionThatSpendsOtherBudgets(t *testing.T) {
	for settings, want := range map[string]int{"ttl: 60": 1, "ttl: 60, counter: health": 0, "ttl: 1": 0} {
		got := mustParse(t, "p.yaml", `cgroup: /a
rules:
  - {matches: /health, `+settings+`, budget: {local: unlimited, global: unlimited}}
  - {matches: ".*", ttl: 60, budget: {local: 20, global: 50}}`).Warnings()
		if len(got) != want || want == 1 && (got[0].Line != 3 || !strings.Contains(got[0].Message, "line 4; give it a counter")) {
			t.Errorf("%s: got %v", settings, got)
		}
	}
}

func TestWarnsOfASecretAsTheValueOfPer(t *testing.T) {
	got := mustParse(t, "p.yaml", ruleWith("x", "1", someBudget)+"    per: {header: Authorization}").Warnings()
	if len(got) != 1 || !strings.Contains(got[0].Message, "authorization holds a secret") {
		t.Errorf("got %v", got)
	}
}
