package decide

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode"
	"unicode/utf8"

	"egress-guard/userspace/wire/header"
	"egress-guard/userspace/wire/trace"
)

// splitBy returns a rule that gives each value two untraced calls, and three in all.
func splitBy(per string) string {
	return `rules: [{matches: '.*//gw/(v1/(?P<name>\w+)|v2/(?P<name>\w+))?', ttl: 60, budget: {local: 5, global: 2, total: 3}, per: {` + per + `}}]`
}

var gatewayURL = []byte("http://gw/")

func fieldsOf(lines ...string) header.Fields {
	return header.Lines([]byte(strings.Join(lines, "\r\n") + "\r\n"))
}

func asTenant(c *Caller, tenant string, id trace.ID) Decision {
	return c.DecideRequest(gatewayURL, id, fieldsOf("X-Tenant: "+tenant))
}

func TestWhereAValueComesFrom(t *testing.T) {
	for _, c := range []struct{ per, path, field, want string }{
		{"header: x-tenant", "", "X-Tenant: blue", "a/blue"},
		{"header: x-tenant", "", "X-Tenant:", "a"},
		{"header: x-tenant", "", "X-Tenant: \x1b[2J\xff\u202e\"é", `a/%1B[2J%FF%E2%80%AE"é`},
		{"header: Host", "", "Host: blue.gw.:81", "a/blue.gw:81"},
		{"baggage: tenant", "", "baggage: x=y, tenant=dark%20blue%0A;p", "a/dark blue%0A"},
		{"baggage: tenant", "", "baggage: x=y", "a"},
		{"group: name", "v1/blue?x", "", "a/blue"},
		{"group: name", "v2/green", "", "a/green"},
		{"group: name", "v3/blue", "", "a"},
	} {
		caller := newWorld(t, 10).function("a", splitBy(c.per))
		d := caller.DecideRequest([]byte("http://gw/"+c.path), trace.ID{}, fieldsOf(c.field))
		equal(t, fmt.Sprintf("%+q", c), d.Function, c.want)
	}
}

func TestValuesSplitAFunctionsBudgetsAndNotATraces(t *testing.T) {
	w := newWorld(t, 10)
	a := w.function("a", splitBy("header: x-tenant"))
	spent := func(tenant string, ids ...trace.ID) (budgets []string) {
		for _, id := range ids {
			budgets = append(budgets, asTenant(a, tenant, id).Budget.String())
		}
		return budgets
	}
	var none trace.ID
	equal(t, "blue", spent("blue", none, none, none, looping, looping), []string{"", "", "global", "", "total"})
	equal(t, "no value", spent("", none, none, none), []string{"", "", "global"})
	equal(t, "green", spent("green", looping, looping, looping), []string{"", "", ""})
	equal(t, "red", spent("red", looping, looping), []string{"", "local"})

	equal(t, "log lines", w.lines("function=a/blue budget=global"), 1)
	equal(t, "the value refused most", w.Stats()[0].Values[0], ValueStats{
		Function: "a/blue", Allowed: 3, Refused: 2, Budgets: []BudgetStats{{"global", 3, 3, 2, 1}, {"total", 5, 5, 3, 1}},
	})
}

func TestAnArrivalIsRefusedUnderItsValue(t *testing.T) {
	a := newWorld(t, 10).function("a", splitBy("header: x-tenant"))
	goRound(callUnread, a)
	d := a.Arrive(Arrival{Trace: looping, Host: []byte("gw"), Target: []byte("/"), Fields: fieldsOf("x-tenant: blue"), Held: true})
	equal(t, "the refusal", fmt.Sprint(d.Outcome, " ", d.Function), "refused a/blue")
}

func TestAFloodOfValuesSharesOneCountAndEvictsNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 10)
		a := w.function("a", splitBy("header: x-tenant"))
		passed := 0
		for i := range 2 * MaxValues {
			if asTenant(a, fmt.Sprint(i), trace.ID{}).Forward() {
				passed++
			}
		}
		equal(t, "calls that passed", passed, MaxValues+2)
		equal(t, "hits of the limit", w.Stats()[0].Limits[limitValues], MaxValues)
		equal(t, "values listed", len(w.Stats()[0].Values), listedValues)

		time.Sleep(59 * time.Second)
		equal(t, "the oldest value", asTenant(a, "0", trace.ID{}).Function, "a/0")
		equal(t, "a new value", asTenant(a, "new", trace.ID{}).Function, "a")
		time.Sleep(time.Second)
		equal(t, "a new value, after the flood", asTenant(a, "new", trace.ID{}).Function, "a/new")
		equal(t, "values left", len(w.Stats()[0].Values), 2)
		w.Flush()
	})
}

func TestLongValuesStayApart(t *testing.T) {
	long := strings.Repeat("é", 1000)
	if a, b := appendValueText(nil, []byte(long+"a")), appendValueText(nil, []byte(long+"b")); string(a) == string(b) {
		t.Errorf("both are %s", a)
	}
}

func FuzzAValueStaysText(f *testing.F) {
	f.Add([]byte("\"}\r\n\x1b]0;\u009b\xff\\"))
	f.Add([]byte(strings.Repeat("é\x00", 100)))
	f.Fuzz(func(t *testing.T, raw []byte) {
		text := string(appendValueText(nil, raw))
		if len(text) > maxValueLen+len("~0123456789abcdef") || !utf8.ValidString(text) || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
			t.Errorf("the text is %q", text)
		}
		var body struct{ Function string }
		if err := json.Unmarshal(Decision{Budget: Global, Function: text}.AppendProblem(nil), &body); err != nil || body.Function != text {
			t.Errorf("the 429 names %q, %v; want %q", body.Function, err, text)
		}
	})
}
