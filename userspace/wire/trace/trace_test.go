package trace

import (
	"encoding/json"
	"os"
	"regexp"
	"strings"
	"testing"
)

const (
	exampleID     = "4bf92f3577b34da6a3ce929d0e0e4736"
	exampleParent = "00-" + exampleID + "-00f067aa0ba902b7-01"
)

// row is a line of testdata/traceparent.jsonl. The rows are model-labelled,
// from the W3C Trace Context text and its test suite. A null id means untraced.
type row struct {
	Headers []string
	TraceID ID
	Why     string
}

func readRows(t testing.TB) []row {
	t.Helper()
	data, err := os.ReadFile("testdata/traceparent.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	var rows []row
	for line := range strings.Lines(string(data)) {
		var r row
		if err := json.Unmarshal([]byte(line), &r); err != nil {
			t.Fatal(err)
		}
		rows = append(rows, r)
	}
	if len(rows) == 0 {
		t.Fatal("no rows")
	}
	return rows
}

func TestTraceparentRows(t *testing.T) {
	for _, r := range readRows(t) {
		var p Parent
		for _, header := range r.Headers {
			if name, value, _ := strings.Cut(header, ":"); strings.EqualFold(name, "traceparent") {
				p.Add([]byte(value))
			}
		}
		if got := p.ID(); got != r.TraceID {
			t.Errorf("%s: %q gives %v, want %v", r.Why, r.Headers, got, r.TraceID)
		}
	}
}

func TestLaterVersionMayHoldCommas(t *testing.T) {
	var p Parent
	p.Add([]byte("cc" + exampleParent[2:] + "-a,b"))
	if got := p.ID().String(); got != exampleID {
		t.Errorf("got %s", got)
	}
}

func TestParentDoesNotAllocate(t *testing.T) {
	value := []byte(exampleParent + ", " + exampleParent)
	if n := testing.AllocsPerRun(100, func() { new(Parent).Add(value) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestParseID(t *testing.T) {
	id, err := ParseID(strings.ToUpper(exampleID))
	if text, _ := id.MarshalText(); err != nil || string(text) != exampleID {
		t.Errorf("got %s, %v", text, err)
	}
	for _, bad := range []string{"", exampleID[2:], exampleID + "00", "g" + exampleID[1:], ID{}.String()} {
		if _, err := ParseID(bad); err == nil {
			t.Errorf("%q is accepted", bad)
		}
	}
}

// FuzzParent holds the parser against the grammar, written as a regular expression.
func FuzzParent(f *testing.F) {
	for _, r := range readRows(f) {
		_, value, _ := strings.Cut(r.Headers[0], ":")
		f.Add(value)
	}
	grammar := regexp.MustCompile(`(?s)^([0-9a-f]{2})-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}(-.*)?$`)
	f.Fuzz(func(t *testing.T, value string) {
		var p Parent
		p.Add([]byte(value))
		first, _, joined := strings.Cut(value, ",")
		want := ID{}.String()
		m := grammar.FindStringSubmatch(strings.Trim(first, " \t"))
		if m != nil && m[1] != "ff" && strings.Trim(m[3], "0") != "" && (m[1] != "00" || m[4] == "") {
			want = m[2]
		}
		// Later members of a list can only spoil the first.
		if got := p.ID(); got.String() != want && (!joined || !got.IsZero()) {
			t.Errorf("%q gives %v, want %s", value, got, want)
		}
	})
}
