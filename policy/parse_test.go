package policy

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

const oneRule = "rules: [{matches: '.*', ttl: 60, budget: {local: 20, global: 50}}]\n"

func mustParse(t testing.TB, file, text string) *Policy {
	t.Helper()
	p, err := Parse(file, []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func fixture(t testing.TB, name string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("testdata", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// meaning strips a policy of its indexes and of where things stood in its file.
func meaning(p *Policy) Policy {
	bare := *p
	bare.File, bare.matcher, bare.selectorLines, bare.inspectLine, bare.Rules = "", matcher{}, nil, 0, nil
	for _, rule := range p.Rules {
		rule.Line, rule.pattern = 0, nil
		bare.Rules = append(bare.Rules, rule)
	}
	return bare
}

// The files in testdata are what users have stored. They must keep their meaning
// in every release.
func TestStoredFiles(t *testing.T) {
	for name, want := range map[string]Policy{
		"edge-runtime.json": {
			Key: "checkout", Cgroups: []string{"/functions/checkout"},
			Rules: []Rule{{Matches: ".*", TTL: time.Minute, Budget: Budget{20, 50, Unlimited, Unlimited, Unlimited}}},
			Skip:  Destinations{Ports: []uint16{22, 25, 53, 465, 587, 3306, 4317, 4318, 5432, 6379, 9092, 11211, 27017}},
		},
		"every-field.yaml": {
			Key: "checkout", Cgroups: []string{"/functions/checkout", `/system.slice/fn\x2d*.service`},
			Priority: -5, Observe: true, ReceivedTraces: true, IgnoreArrivals: true, DenyWhenDown: true,
			Rules: []Rule{
				{Matches: `^https://api\.example\.com/`, TTL: 5 * time.Minute, Counter: "api", Budget: Budget{0, Unlimited, 1000, 100, Unlimited}},
				{Matches: ".*", TTL: 1500 * time.Millisecond, Budget: Budget{20, 50, Unlimited, Unlimited, Unlimited}},
			},
			Skip:    Destinations{Ports: []uint16{4317}, CIDRs: []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16"), netip.MustParsePrefix("192.0.2.1/32")}},
			Only:    Destinations{Ports: []uint16{80, 443}, CIDRs: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("fd00::/8")}},
			Inspect: []string{"api.example.com", "*.fn.example.com", "10.0.0.7"},
		},
		"shared-process.yaml": {
			Key: "runtime", Cgroups: []string{"/runtime"},
			ReceivedTraces: true, InheritedTraces: true, TraceHeaders: []string{"sentry-trace", "x-b3-traceid"},
			Rules: []Rule{
				{Matches: "/v1/(?P<name>[^/]+)", TTL: time.Minute, Per: Per{Group: "name"}, Budget: Budget{20, 50, Unlimited, Unlimited, 10}},
				{Matches: "/v2/", TTL: time.Minute, Per: Per{Baggage: "tenantId"}, Budget: Budget{20, 50, Unlimited, Unlimited, 0}},
				{Matches: ".*", TTL: time.Minute, Per: Per{Header: "x-tenant"}, Budget: Budget{20, 50, Unlimited, Unlimited, Unlimited}},
			},
			Skip: Destinations{Ports: defaultSkipPorts},
		},
		"pods.yaml": {
			Pods: &PodSelector{
				Namespace: "team-*", Labels: map[string]string{"tier": "function", "version": "1.10", "guarded": "true"},
				Containers: []string{"app", "worker"}, KeyLabel: "app.kubernetes.io/name",
			},
			Rules: []Rule{{Matches: ".*", TTL: time.Minute, Budget: Budget{20, 50, Unlimited, Unlimited, Unlimited}}},
			Skip:  Destinations{Ports: defaultSkipPorts},
		},
	} {
		if got := meaning(mustParse(t, name, fixture(t, name))); !reflect.DeepEqual(got, want) {
			t.Errorf("%s:\n got %+v\nwant %+v", name, got, want)
		}
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	utf16 := func(order unicode.Endianness) func(string) string {
		return func(s string) string {
			encoded, _ := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(s)
			return encoded
		}
	}
	for how, save := range map[string]func(string) string{
		"BOM and CRLF":     func(s string) string { return "\uFEFF" + strings.ReplaceAll(s, "\n", "\r\n") },
		"UTF-16LE":         utf16(unicode.LittleEndian),
		"UTF-16BE":         utf16(unicode.BigEndian),
		"no final newline": strings.TrimSpace,
		"trailing spaces":  func(s string) string { return strings.ReplaceAll(s, "\n", "  \n") },
		"document markers": func(s string) string { return "%YAML 1.2\n---\n" + s + "---\n# end\n" },
		"empty documents":  func(s string) string { return "---\n# Source: chart\n---\n---\n" + s + "...\n" },
		"Latin-1 comment":  func(s string) string { return "# caf\xe9\n" + s },
	} {
		for _, name := range []string{"edge-runtime.json", "every-field.yaml", "pods.yaml"} {
			clean := fixture(t, name)
			got, err := Parse(name, []byte(save(clean)))
			if err != nil {
				t.Errorf("%s: %v", how, err)
			} else if want := meaning(mustParse(t, name, clean)); !reflect.DeepEqual(meaning(got), want) {
				t.Errorf("%s, %s:\n got %+v\nwant %+v", name, how, meaning(got), want)
			}
		}
	}
}

func TestSpellings(t *testing.T) {
	want := meaning(mustParse(t, "", "cgroup: /a\nrules:\n"+strings.Repeat("- {matches: /x, ttl: 60, budget: {local: 10, global: 1000000}}\n", 2)))
	for how, text := range map[string]string{
		"aliases and merges": "cgroup: a/\nrules:\n- &r {matches: /x, ttl: 1m, budget: &b {local: 10, global: 1000000}}\n- <<: *r\n  budget: *b\n",
		"own keys first":     "cgroup: [/a, /a]\nrules:\n- &r {matches: /x, ttl: 60, budget: {local: 10, global: 1000000}}\n- {<<: [*r, {ttl: 5}], matches: /x}\n",
		"numbers":            "cgroup: //a\nrules:\n- {matches: /x, ttl: '60', budget: {local: 010, global: 1e+06}}\n- {matches: !!str /x, ttl: 60.0, budget: {local: \"10\", global: 1000000.0}}\n",
		"block scalar":       "cgroup: /a\nrules:\n- &r\n  matches: >\n    /x\n  ttl: 60\n  budget: {local: 10, global: 1000000}\n- *r\n",
		"compact JSON":       `{"cgroup":"\/a","rules":[{"matches":"\u002fx","ttl":60,"budget":{"local":10,"global":1000000}},{"matches":"/x","ttl":60,"budget":{"local":10,"global":1000000}}]}`,
		"JSON with tabs":     "{\n\t\"cgroup\": \"/a\",\n\t\"rules\": [\n\t\t{\n\t\t\t\"matches\": \"/x\",\n\t\t\t\"ttl\": 60,\n\t\t\t\"budget\": {\n\t\t\t\t\"local\": 10,\n\t\t\t\t\"global\": 1000000\n\t\t\t}\n\t\t},\n\t\t{\"matches\":\t\"/x\",\t\"ttl\":\t60,\"budget\":{\"local\":10,\"global\":1000000}}\n\t]\n}\n",
	} {
		got, err := Parse(how, []byte(text))
		if err != nil {
			t.Error(err)
		} else if !reflect.DeepEqual(meaning(got), want) {
			t.Errorf("%s:\n got %+v\nwant %+v", how, meaning(got), want)
		}
	}
}

func ruleWith(matches, ttl, budget string) string {
	return "cgroup: /a\nrules:\n  - matches: " + matches + "\n    ttl: " + ttl + "\n    budget: " + budget + "\n"
}

const someBudget = "{local: 1, global: 1}"

var mistakes = []struct {
	text string
	line int
	says string
}{
	{"", 0, "empty"},
	{"# nothing yet\n", 0, "empty"},
	{"k\x00e\x00y\x00", 0, "UTF-8"},
	{"hello", 1, "must be a mapping"},
	{"- cgroup: /a\n", 1, "the file is a list, and must be one policy"},
	{`[{"cgroup": "/a", "rules": []}]`, 1, "remove the [ ] around it"},
	{"- {matches: x, ttl: 1}\n", 1, `put them under "rules:"`},
	{"---\n# nothing yet\n---\n", 0, "empty"},
	{"const o = {\n  cgroup: '/a',\n};\n", 1, `"const o =" is program code`},
	{"export const o: Options = {cgroup: '/a'}", 1, `"export const o: Options =" is program code`},
	{"module.exports = {\n  cgroup: '/a'\n}\n", 1, `"module.exports =" is program code`},
	{"export default {cgroup: '/a'}", 1, `"export default" is program code`},
	{"{\n  cgroup: '/a',\n  " + oneRule + "};\n", 4, `the ";" after the object`},
	{"{cgroup: '/a', " + strings.TrimSpace(oneRule) + "};", 1, `the ";" after the object`},
	{"{\n  cgroup: '/a', /* mine */\n  " + oneRule + "}\n", 2, "/* does not begin a comment"},
	{"cgroup:/a\n" + oneRule, 1, `a space after "cgroup:"`},
	{"cgroup: /a\nrules:\n  - matches: x\n    ttl:60\n    budget: " + someBudget, 4, `a space after "ttl:"`},
	{"cgroup: /a\nrules:\n  - matches:'.*'\n    ttl: 60\n", 3, `a space after "matches:"`},
	{ruleWith("x", "1", "\n      local:1\n      global:1"), 6, `a space after "local:"`},
	{ruleWith("'a,ttl:1'", "0 # ttl:0", someBudget), 4, "between 1ms and 30 days"},
	{"cgroup = \"/a\"\n", 1, `write "cgroup: "`},
	{"apiVersion: v1\nkind: ConfigMap\ndata:\n  a.yaml: |\n    cgroup: /a\n", 1, "such as a ConfigMap"},
	{`{"data": {"a.yaml": "cgroup: /a"}, "kind": "ConfigMap"}`, 1, "such as a ConfigMap"},
	{"image: {tag: a}\npolicies:\n  a: {cgroup: /a}\n", 1, "the chart's values"},
	{ruleWith("'*.a.example/**'", "1", someBudget), 3, `write '.*\.a\.example/.*'`},
	{oneRule, 1, "selects nothing"},
	{"cgroup: /a /b\n" + oneRule, 1, "write a list"},
	{"cgroup: /a,/b\n" + oneRule, 1, "write a list"},
	{"cgroup:\n  - a\n   - b\n" + oneRule, 2, "write a list"},
	{"cgroup:\n  -/a\n" + oneRule, 1, "write a list"},
	{"cgroup: /a\nskip: {cidrs: [10.0.0.0/8]}\nonly: {cidrs: [10.1.0.0/16]}\n" + oneRule, 3, "10.1.0.0/16 would never be guarded"},
	{"cgroup: /a\n", 1, "no rules"},
	{"cgroup: /a\nrules: []\n", 2, "no rules"},
	{"cgroup: /a\nrules:\n", 2, "rules has no value"},
	{"cgroup: /a\nrules:\n  matches: x\n", 2, `begin each entry with "- "`},
	{"# one\r\n# two\r\ncgroups: /a\r\n", 3, `did you mean "cgroup"?`},
	{"cgroup: /a\non_agent_down: deny\n", 2, `did you mean "onAgentDown"?`},
	{"cgroup: /a\nflavour: x\n", 2, "the keys here are key, cgroup"},
	{"cgroup: /a\nttl: 60\n", 2, "belongs in an entry of rules"},
	{"cgroup: /a\ntraceRateLimitOptions: {}\n", 2, "top level"},
	{"\"\\e[2J\": 1\n", 1, `\x1b[2J`},
	{"cgroup: /a\ncgroup: /b\n" + oneRule, 2, "keep one"},
	{`{"cgroup": "/a", "cgroup": "/b"}`, 1, "keep one"},
	{"cgroup: /a\n" + oneRule + "---\ncgroup: /b\n", 4, "file of its own"},
	{"cgroup: /a\n" + oneRule + "---\n---\ncgroup: /b\n", 5, "file of its own"},
	{"cgroup: /a\nrules:\n\t- matches: x\n", 3, "spaces, not tabs"},
	{"cgroup: /a\npods: {namespace: x}\n", 2, "not both"},
	{"```yaml\ncgroup: /a\n", 1, "Markdown fence"},
	{"// mine\n{}", 1, "does not begin a comment"},
	{"key: a # it’s fine\ncgroup:\u00a0/a\n", 2, "no-break space"},
	{ruleWith("“.*”", "1", someBudget), 3, "typographic quote"},
	{"cgroup: '/a '\n", 1, "remove the space"},
	{"cgroup: /a\nkey: ' a'\n", 2, "remove the space"},
	{"cgroup: []\n", 1, "empty list"},
	{"cgroup: ''\n", 1, "name a path"},
	{"cgroup: /sys/fs/cgroup/fn/a\n", 1, `write "/fn/a"`},
	{"cgroup: 0::/fn/a\n", 1, `write "/fn/a"`},
	{"cgroup:\n- /a\n- /a/../b\n", 3, `without ".."`},
	{"cgroup: /a/**\n", 1, "descendants are always included"},
	{"cgroup: '/fn/{a,b}'\n", 1, "write a list"},
	{"cgroup: '/fn/[a'\n", 1, "not a valid glob"},
	{"cgroup: /a\nkey: ''\n", 2, "key is empty"},
	{"cgroup: /a\nkey: \"a\\nb\"\n", 2, "printable"},
	{"cgroup: /a\nmode: audit\n", 2, "write enforce or observe"},
	{"cgroup: /a\narrivals: off\n", 2, "write charge or ignore"},
	{"cgroup: /a\ntraces: true\n", 2, "write any, received or inherited"},
	{"cgroup: /a\ntraceHeaders: [x-request-id]\n", 2, "write one of b3, "},
	{"cgroup: /a\ntraceHeaders: [Traceparent]\n", 2, "always read"},
	{"cgroup: /a\ntraceHeaders: b3, sentry-trace\n", 2, "write a list"},
	{ruleWith("x", "1", someBudget) + "    per: x-tenant\n", 6, "write one of {header: NAME}"},
	{ruleWith("x", "1", someBudget) + "    per: {header: a, baggage: b}\n", 6, "exactly one key"},
	{ruleWith("x", "1", someBudget) + "    per: {header: 'x-tenant: a'}\n", 6, "the name alone"},
	{ruleWith("(x)", "1", someBudget) + "    per: {group: fn}\n", 6, "put (?P<fn>...) around"},
	{ruleWith("(", "1", someBudget) + "    per: {group: fn}\n", 3, "missing closing )"},
	{"cgroup: /a\nonAgentDown: block\n", 2, "write allow or deny"},
	{"cgroup: /a\npriority: high\n", 2, "whole number"},
	{"cgroup: /a\nskip: {ports: [0]}\n", 2, "not a port"},
	{"cgroup: /a\nskip: {ports: [8000-9000]}\n", 2, "not a port"},
	{"cgroup: /a\nskip: {cidrs: [db.internal]}\n", 2, "not a CIDR"},
	{"cgroup: /a\nonly: {ports: []}\n", 2, "only.ports is empty"},
	{"cgroup: /a\nskip: {ports: [80]}\nonly: {ports: [80]}\n", 3, "in both"},
	{"cgroup: /a\ntls: {inspect: ['https://a.example']}\n", 2, "leave out the scheme"},
	{"cgroup: /a\ntls: {inspect: ['*']}\n", 2, "not a host"},
	{"cgroup: /a\ntls:\n  inspect:\n    - *.example.com\n", 4, "put it in quotes"},
	{"pods: {}\n", 1, `namespace: "*"`},
	{"pods: {namespace: Shop}\n", 1, "lower-case"},
	{"pods: {labels: {app: 'a*'}}\n", 1, "no glob"},
	{"pods:\n  labels:\n    matchLabels: {app: a}\n", 3, "directly under"},
	{"pods: {namespace: a, containers: ['*']}\n", 1, "container's name"},
	{"key: a\npods: {namespace: a, keyLabel: app}\n", 2, "remove one"},
	{"cgroup: /a\nrules:\n- {ttl: 1, budget: " + someBudget + "}\n", 3, "no pattern"},
	{"cgroup: /a\nrules:\n- {matches: x, budget: " + someBudget + "}\n", 3, "no ttl"},
	{"cgroup: /a\nrules:\n- {matches: x, ttl: 1}\n", 3, "no budget"},
	{ruleWith("'('", "1", someBudget), 3, "missing closing )"},
	{ruleWith("'*'", "1", someBudget), 3, "like a glob; in RE2, write '.*'"},
	{ruleWith("'^(?!x)'", "1", someBudget), 3, "no lookaround"},
	{ruleWith(`"a\.b"`, "1", someBudget), 3, "single quotes"},
	{ruleWith(`"\bword"`, "1", someBudget), 3, "single quotes"},
	{ruleWith("[abc]", "1", someBudget), 3, "put it in quotes"},
	{ruleWith("x", "0", someBudget), 4, "between 1ms and 30 days"},
	{ruleWith("x", "-5s", someBudget), 4, "between 1ms and 30 days"},
	{ruleWith("x", "1e30", someBudget), 4, "between 1ms and 30 days"},
	{ruleWith("x", "1d", someBudget), 4, "24h"},
	{ruleWith("x", "1", "20"), 5, "must be a mapping"},
	{ruleWith("x", "1", "{global: 1}"), 5, "budget.local is missing"},
	{ruleWith("x", "1", "{local: 1}"), 5, "budget.global is missing"},
	{ruleWith("x", "1", "{local: -1, global: 1}"), 5, `or "unlimited"`},
	{ruleWith("x", "1", "{local: 1.5, global: 1}"), 5, "whole number"},
	{ruleWith("x", "1", "{local: 1, global: 1.000}"), 5, "whole number"},
	{ruleWith("x", "1", "{local: 1, global: 1, total: 99999999999999999999}"), 5, "whole number"},
	{ruleWith("x", "1", "{local: 1, globl: 1}"), 5, `did you mean "global"?`},
	{ruleWith("x", "1", "&b {<<: *b}"), 5, "merged into itself"},
}

func wantError(t *testing.T, text string, line int, says string) {
	t.Helper()
	_, err := Parse("p.yaml", []byte(text))
	got, ok := errors.AsType[*Error](err)
	if !ok || got.File != "p.yaml" || got.Line != line || !strings.Contains(got.Message, says) {
		t.Errorf("%.100q:\n got %v\nwant line %d and %q", text, err, line, says)
	}
}

func TestErrorsNameLineAndFix(t *testing.T) {
	for _, m := range mistakes {
		wantError(t, m.text, m.line, m.says)
	}
}

func TestLimits(t *testing.T) {
	const rule = "- {matches: x, ttl: 1, counter: c, budget: {local: 1, global: 1, total: 1, lifetime: 1}}\n"
	mustParse(t, "", "cgroup: /a\nrules:\n"+strings.Repeat(rule, MaxRules))
	wantError(t, "cgroup: /a\nrules:\n"+strings.Repeat(rule, MaxRules+1), 2, "keep it to 1000")
	wantError(t, strings.Repeat("#", MaxFileSize+1), 0, "larger than 256 KiB")
	wantError(t, strings.Repeat("[", 30_000), 1, "nested")
	wantError(t, strings.Repeat("- ", 30_000), 1, "nested")
	wantError(t, "["+strings.Repeat("1,", 100_000), 0, "too many values")
	wantError(t, strings.Repeat("k", 1000)+": 1", 1, "key is longer")
	wantError(t, ruleWith(strings.Repeat("x", 5000), "1", someBudget), 3, "longer than 4096")
	wantError(t, ruleWith(strings.Repeat("x{1000}", 11), "1", someBudget), 3, "too complex")

	bomb := "&a0 {local: 1}"
	for i := 1; i < 7; i++ {
		bomb += ", &a" + strconv.Itoa(i) + " {<<: [" + strings.Repeat("*a"+strconv.Itoa(i-1)+", ", 30) + "]}"
	}
	wantError(t, ruleWith("x", "1", "{<<: ["+bomb+"]}"), 5, "aliases expand")
}

func TestGuards(t *testing.T) {
	for _, c := range []struct {
		fields, dst string
		want        bool
	}{
		{"", "10.0.0.1:80", true},
		{"", "10.0.0.1:5432", false},
		{"skip: {ports: []}", "10.0.0.1:5432", true},
		{"skip: {cidrs: [10.0.0.0/8]}", "192.0.2.1:5432", false},
		{"skip: {cidrs: [10.0.0.0/8]}", "[::ffff:10.0.0.1]:80", false},
		{"skip: {cidrs: ['::ffff:10.0.0.0/104']}", "10.0.0.1:80", false},
		{"skip: {cidrs: ['fe80::/10']}", "[fe80::1%eth0]:80", false},
		{"only: {ports: [9092]}", "10.0.0.1:9092", true},
		{"only: {ports: [9092]}", "10.0.0.1:80", false},
		{"only: {ports: [80], cidrs: [10.0.0.0/8]}", "192.0.2.1:80", false},
		{"only: {cidrs: [10.0.0.0/8]}\nskip: {cidrs: [10.0.0.1]}", "10.0.0.1:80", false},
		{"only: {cidrs: [10.0.0.0/8]}\nskip: {cidrs: [10.0.0.1]}", "10.0.0.2:80", true},
	} {
		p := mustParse(t, "", "cgroup: /a\n"+oneRule+c.fields)
		if got := p.Guards(netip.MustParseAddrPort(c.dst)); got != c.want {
			t.Errorf("%q guards %s: %v", c.fields, c.dst, got)
		}
	}
}

func TestInspects(t *testing.T) {
	p := mustParse(t, "", "cgroup: /a\n"+oneRule+"tls: {inspect: [API.example.com., '*.fn.example', 'fd00:0::1']}")
	for host, want := range map[string]bool{
		"api.example.com": true, "Api.Example.Com.": true, "x.api.example.com": false,
		"a.fn.example": true, "a.b.fn.example": true, "fn.example": false, "afn.example": false,
		"fd00::1": true, "[fd00::1]": true, "": false,
	} {
		if got := p.Inspects(host); got != want {
			t.Errorf("Inspects(%q) = %v", host, got)
		}
	}
}

func TestAPanicIsAnErrorOfTheFile(t *testing.T) {
	p, err := contain(func(string, []byte) (*Policy, *Error) { panic("index\x1b") }, "p.yaml", nil)
	if p != nil || err == nil || !strings.HasPrefix(err.Error(), `p.yaml: the YAML reader failed on this file (index\x1b)`) {
		t.Errorf("got %v, %v", p, err)
	}
}

func FuzzParse(f *testing.F) {
	for _, name := range []string{"edge-runtime.json", "every-field.yaml", "pods.yaml"} {
		f.Add([]byte(fixture(f, name)))
	}
	for _, m := range mistakes {
		f.Add([]byte(m.text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		p, err := readPolicy("p.yaml", data) // Parse would hide a panic
		if err != nil {
			if strings.ContainsFunc(err.Error(), func(r rune) bool { return !strconv.IsPrint(r) }) {
				t.Fatalf("unprintable message %q", err)
			}
			return
		}
		if len(p.Rules) == 0 || (p.Pods == nil) == (len(p.Cgroups) == 0) {
			t.Fatalf("accepted a policy that guards nothing: %+v", p)
		}
		for _, rule := range p.Rules {
			if b := rule.Budget; rule.TTL < MinTTL || min(b.Local, b.Global, b.Total, b.Lifetime) < Unlimited {
				t.Fatalf("accepted the rule %+v", rule)
			}
			checkMatch(t, p, []byte("http://a.example/"+rule.Matches))
		}
	})
}
