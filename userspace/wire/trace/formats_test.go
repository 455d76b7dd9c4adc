package trace

import (
	"encoding/binary"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"egress-guard/policy"
	"egress-guard/userspace/wire/header"
)

const (
	b3ID     = "80f198ee56343ba864fe8b2a57d3eff7"
	amazonID = "67891233abcdef012345678912345678"
	googleID = "105445aa7843bc8bf206b12000100000"
	sentryID = "771a43a4192642f0b136d5159a501700"
)

// formatCases has the examples that each header's makers publish, and the edges of its
// grammar. An id is given without its leading zeros.
var formatCases = []struct{ lines, want string }{
	{"b3: " + b3ID + "-e457b5a2e4d86bd1-1-05e3ac9a4f6e3b90", b3ID},
	{"b3: 4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7", "4bf92f3577b34da6a3ce929d0e0e4736"},
	{"b3: 4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-d-5b4185666d50f68b", "4bf92f3577b34da6a3ce929d0e0e4736"},
	{"b3: 0", ""},
	{"b3: d", ""},
	{"b3: a3ce929d0e0e4736-00f067aa0ba902b7-0", "a3ce929d0e0e4736"},
	{"b3: " + b3ID + "-e457b5a2e4d86bd1-05e3ac9a4f6e3b90", b3ID},
	{"b3: " + b3ID, ""},
	{"b3: " + b3ID + "-e457b5a2e4d86bd1-x", ""},
	{"b3: " + b3ID + "-e457b5a2e4d86bd1-1-", ""},

	{"X-B3-TraceId: " + b3ID, b3ID},
	{"X-B3-TraceId: a3ce929d0e0e4736", "a3ce929d0e0e4736"},
	{"X-B3-TraceId: " + strings.ToUpper(b3ID), ""},
	{"X-B3-TraceId: " + b3ID[1:], ""},
	{"X-B3-TraceId: 0000000000000000", ""},
	{"X-B3-TraceId: " + b3ID + "\nX-B3-TraceId: " + b3ID + ", " + b3ID, b3ID},
	{"X-B3-TraceId: " + b3ID + "\nX-B3-TraceId: " + googleID, ""},

	{"uber-trace-id: 4bf92f3577b34da6a3ce929d0e0e4736:00f067aa0ba902b7:0:1", "4bf92f3577b34da6a3ce929d0e0e4736"},
	{"uber-trace-id: 3ce929d0e0e4736:f067aa0ba902b7:0:03", "3ce929d0e0e4736"},
	{"uber-trace-id: ABC%3A1%3a0%3A1", "abc"},
	{"uber-trace-id: 0:1:0:1", ""},
	{"uber-trace-id: 1:0:0:1", ""},
	{"uber-trace-id: 1:1:0", ""},
	{"uber-trace-id: 1" + b3ID + ":1:0:1", ""},

	{"X-Amzn-Trace-Id: Root=1-5759e988-bd862e3fe1be46a994272793;Parent=53995c3f42cd8ad8;Sampled=1", "5759e988bd862e3fe1be46a994272793"},
	{"X-Amzn-Trace-Id: Root=1-67891233-abcdef012345678912345678", amazonID},
	{"X-Amzn-Trace-Id: Self=1-67891234-12456789abcdef012345678;Root=1-67891233-abcdef012345678912345678;CalledFrom=app", amazonID},
	{"X-Amzn-Trace-Id: Own=a,b; Root=1-67891233-abcdef012345678912345678", amazonID},
	{"X-Amzn-Trace-Id: Self=1-67891233-abcdef012345678912345678", ""},
	{"X-Amzn-Trace-Id: Root=2-67891233-abcdef012345678912345678", ""},
	{"X-Amzn-Trace-Id: Root=1-6789123-3abcdef012345678912345678", ""},

	{"X-Cloud-Trace-Context: " + googleID + "/1;o=1", googleID},
	{"X-Cloud-Trace-Context: " + googleID + "/18446744073709551615", googleID},
	{"X-Cloud-Trace-Context: " + googleID + ";o=0", googleID},
	{"X-Cloud-Trace-Context: " + strings.ToUpper(googleID), googleID},
	{"X-Cloud-Trace-Context: " + googleID + "/span", ""},
	{"X-Cloud-Trace-Context: " + googleID[2:] + "/1;o=1", ""},

	{"x-datadog-trace-id: 1234567890123456789", "112210f47de98115"},
	{"x-datadog-trace-id: 1234567890123456789\nx-datadog-tags: _dd.p.dm=-1,_dd.p.tid=640cfd8d00000000", "640cfd8d00000000112210f47de98115"},
	{"x-datadog-trace-id: 1234567890123456789\nx-datadog-tags: _dd.p.tid=640cfd8d", "112210f47de98115"},
	{"x-datadog-trace-id: 18446744073709551615", "ffffffffffffffff"},
	{"x-datadog-trace-id: 18446744073709551617", ""},
	{"x-datadog-trace-id: 0\nx-datadog-tags: _dd.p.tid=640cfd8d00000000", ""},
	{"x-datadog-trace-id: -1", ""},
	{"x-datadog-trace-id: ff", ""},

	{"sentry-trace: " + sentryID + "-1234567890abcdef-1", sentryID},
	{"sentry-trace: " + sentryID + "-7c51afd529da4a2a", sentryID},
	{"sentry-trace: " + sentryID + "-7c51afd529da4a2a-", sentryID},
	{"sentry-trace: " + sentryID + "-7c51afd529da4a2a-2", ""},
	{"sentry-trace: " + sentryID, ""},
	{"sentry-trace: 1", ""},
}

func allFormats() (names []string) {
	for _, f := range formats {
		names = append(names, f.name)
	}
	return names
}

func TestFormats(t *testing.T) {
	names := allFormats()
	for _, c := range formatCases {
		fields := header.Lines([]byte(c.lines))
		if got := strings.TrimLeft(From(fields, names).String(), "0"); got != c.want {
			t.Errorf("%q names the trace %q, want %q", c.lines, got, c.want)
		}
		name, _, _ := strings.Cut(strings.ToLower(c.lines), ":")
		if got := OtherHeader(fields); (got == name) != (c.want != "") {
			t.Errorf("the tracing header of %q is %q", c.lines, got)
		}
		if n := testing.AllocsPerRun(10, func() { From(fields, names) }); n != 0 {
			t.Errorf("%q takes %v allocations", c.lines, n)
		}
	}
}

func TestTheFirstListedHeaderWithATraceWins(t *testing.T) {
	fields := header.Lines([]byte("b3: 0\nx-b3-traceid: " + b3ID + "\nx-cloud-trace-context: " + googleID))
	for names, want := range map[string]string{
		"b3 x-cloud-trace-context x-b3-traceid": googleID,
		"x-b3-traceid x-cloud-trace-context":    b3ID,
		"sentry-trace":                          ID{}.String(),
	} {
		if got := From(fields, strings.Fields(names)).String(); got != want {
			t.Errorf("%s: got %s, want %s", names, got, want)
		}
	}
}

func TestAPolicyCanListEveryFormat(t *testing.T) {
	text := "cgroup: /fn\nrules: [{matches: a, ttl: 1, budget: {local: 1, global: 1}}]\ntraceHeaders: [" + strings.Join(allFormats(), ", ") + "]"
	if _, err := policy.Parse("test.yaml", []byte(text)); err != nil {
		t.Error(err)
	}
}

// FuzzFormatsFollowTheirGrammars compares each reader with a regular expression,
// whose groups are the digits of the trace id.
func FuzzFormatsFollowTheirGrammars(f *testing.F) {
	grammars := map[string]*regexp.Regexp{}
	for name, grammar := range map[string]string{
		"b3":                    `([0-9a-f]{16}|[0-9a-f]{32})-H{16}(?:-[01d])?(?:-H{16})?`,
		"x-b3-traceid":          `([0-9a-f]{16}|[0-9a-f]{32})`,
		"uber-trace-id":         `(H{1,32}):H{1,16}:H{1,16}:H{1,2}`,
		"x-amzn-trace-id":       `(?:.*;)?\s*Root=1-(H{8})-(H{24})\s*(?:;.*)?`,
		"x-cloud-trace-context": `(H{32})(?:/\d+)?(?:;.*)?`,
		"x-datadog-trace-id":    `\d+`,
		"sentry-trace":          `(H{32})-H{16}(?:-[01]?)?`,
	} {
		grammars[name] = regexp.MustCompile(`(?s)^` + strings.ReplaceAll(grammar, "H", "[[:xdigit:]]") + `$`)
	}
	for _, c := range formatCases {
		_, value, _ := strings.Cut(c.lines, ": ")
		f.Add([]byte(value))
	}
	f.Fuzz(func(t *testing.T, value []byte) {
		for _, format := range formats {
			id, text := format.read(value), string(value)
			if id.IsZero() {
				continue
			}
			if format.name == "uber-trace-id" {
				text = string(header.AppendUnescaped(nil, value))
			}
			groups := grammars[format.name].FindStringSubmatch(text)
			if groups == nil {
				t.Fatalf("%s: %q is taken for %s", format.name, value, id)
			}
			got, want := id.String(), strings.ToLower(strings.Join(groups[1:], ""))
			if format.name == datadogHeader {
				got, want = fmt.Sprint(binary.BigEndian.Uint64(id[8:])), text
			}
			// Amazon's header may have several roots, and the expression finds the last.
			if strings.TrimLeft(got, "0") != strings.TrimLeft(want, "0") && strings.Count(text, "Root=") < 2 {
				t.Errorf("%s: %q is taken for %s", format.name, value, id)
			}
		}
	})
}

func FuzzEveryFormatCarriesAnyID(f *testing.F) {
	f.Add(uint64(0), uint64(1))
	f.Add(uint64(1<<63), uint64(1<<64-1))
	f.Fuzz(func(t *testing.T, high, low uint64) {
		low = max(low, 1)
		id := fmt.Sprintf("%016x%016x", high, low)
		for _, lines := range []string{
			"b3: " + id + "-00f067aa0ba902b7-1",
			"x-b3-traceid: " + id,
			"uber-trace-id: " + strings.TrimLeft(id, "0") + ":1:0:1",
			"x-amzn-trace-id: Root=1-" + id[:8] + "-" + id[8:],
			"x-cloud-trace-context: " + id + "/1;o=1",
			fmt.Sprintf("x-datadog-trace-id: %d\nx-datadog-tags: _dd.p.tid=%016x", low, high),
			"sentry-trace: " + id + "-00f067aa0ba902b7",
		} {
			if got := From(header.Lines([]byte(lines)), allFormats()).String(); got != id {
				t.Errorf("%q names the trace %s", lines, got)
			}
		}
	})
}
