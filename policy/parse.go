package policy

import (
	"errors"
	"math"
	"regexp"
	"regexp/syntax"
	"strconv"
	"strings"
	"time"
)

// Parse reads one policy, in YAML or JSON. file only names it in errors and in
// [Policy.File]. An error is an [*Error].
func Parse(file string, data []byte) (*Policy, error) {
	p, err := parse(file, data)
	if err != nil {
		return nil, err
	}
	return p, nil
}

func parse(file string, data []byte) (*Policy, *Error) {
	return contain(readPolicy, file, data)
}

// contain makes a panic in read, which runs the YAML library, an error of that
// one file. Otherwise saving the file would crash the agent, at every restart too.
func contain(read func(string, []byte) (*Policy, *Error), file string, data []byte) (p *Policy, err *Error) {
	defer func() {
		if cause := recover(); cause != nil {
			d := document{file: file}
			d.fail(0, "the YAML reader failed on this file (%v); write it in plainer YAML, or as JSON", cause)
			p, err = nil, d.err
		}
	}()
	return read(file, data)
}

func readPolicy(file string, data []byte) (*Policy, *Error) {
	top := readDocument(file, data)
	checkWrapper(top)
	f := top.fields("", policyKeys...)
	p := &Policy{
		File:           file,
		Key:            readName(f["key"]),
		Priority:       readPriority(f["priority"]),
		Observe:        readChoice(f["mode"], "enforce", "observe"),
		IgnoreArrivals: readChoice(f["arrivals"], "charge", "ignore"),
		DenyWhenDown:   readChoice(f["onAgentDown"], "allow", "deny"),
	}

	switch cgroup, pods := f["cgroup"], f["pods"]; {
	case cgroup.present() && pods.present():
		pods.fail("a policy selects by cgroup or by pods, not both; split it into two files")
	case cgroup.present():
		p.readCgroups(cgroup)
	case pods.present():
		p.readPods(pods)
	default:
		top.fail(`the policy selects nothing; add "cgroup: /path/of/the/function", or pods`)
	}
	p.readDestinations(f["skip"], f["only"])
	p.readTLS(f["tls"])
	p.readTracing(f["traces"], f["traceHeaders"])

	var patterns []*regexp.Regexp
	for _, item := range f["rules"].list(MaxRules) {
		rule, pattern := readRule(item)
		p.Rules, patterns = append(p.Rules, rule), append(patterns, pattern)
	}
	if len(p.Rules) == 0 {
		top.doc.fail(max(f["rules"].line, top.line),
			`the policy has no rules; add one, or start from what "egress-guard init" writes`)
	}

	top.doc.nameSlip()
	if top.doc.err != nil {
		return nil, top.doc.err
	}
	for i := range p.Rules {
		if p.Rules[i].Per.Group != "" {
			p.Rules[i].pattern = &groupPattern{patterns[i], len(program(patterns[i].String()).Inst)}
		}
	}
	p.matcher = newMatcher(patterns)
	return p, nil
}

func readRule(v value) (Rule, *regexp.Regexp) {
	f := v.fields("", ruleKeys...)
	switch {
	case !f["matches"].present():
		v.fail(`the rule has no pattern; add matches: ".*" to charge every request`)
	case !f["ttl"].present():
		v.fail(`the rule has no ttl; add "ttl: 60" for a window of 60 seconds`)
	case !f["budget"].present():
		v.fail(`the rule has no budget; add "budget: {local: 20, global: 50}"`)
	}
	pattern := readPattern(f["matches"])
	return Rule{
		Matches: f["matches"].text(),
		TTL:     readTTL(f["ttl"]),
		Counter: readName(f["counter"]),
		Budget:  readBudget(f["budget"]),
		Per:     readPer(f["per"], pattern),
		Line:    v.line,
	}, pattern
}

func readPattern(v value) *regexp.Regexp {
	text := v.text()
	if len(text) > maxPatternLen {
		v.fail("the pattern is longer than %d bytes; split it into several rules", maxPatternLen)
		return nil
	}
	// A URL holds no control character. In double quotes, "\b" becomes one.
	if strings.ContainsFunc(text, func(r rune) bool { return r < ' ' }) {
		v.fail("the pattern %s holds a control character, so no URL can match it; write it on one line, in single quotes", quote(text))
	}
	pattern, err := regexp.Compile(text)
	if syntaxErr, ok := errors.AsType[*syntax.Error](err); ok {
		fix := "put a backslash before a character that is meant literally"
		switch advice := otherNotation(text); {
		case advice != "":
			fix = advice
		case syntaxErr.Code == syntax.ErrMissingRepeatArgument:
			fix = `it is not a glob: write ".*" for any text`
		case syntaxErr.Code == syntax.ErrInvalidPerlOp, strings.HasPrefix(syntaxErr.Expr, "(?<"):
			fix = "RE2 has no lookaround: to exempt some URLs, put first a rule with unlimited budgets and a counter of its own"
		}
		v.fail("matches is not a valid regular expression: %s: %s; %s", syntaxErr.Code, quote(syntaxErr.Expr), fix)
	}
	if err == nil && len(program(text).Inst) > maxPatternSteps {
		v.fail("the pattern is too complex; use + or * in place of large counts such as {1000}")
	}
	return pattern
}

func readTTL(v value) time.Duration {
	if !v.present() {
		return 0
	}
	text := v.text()
	seconds, ok := parseNumber(text)
	if !ok {
		duration, err := time.ParseDuration(text)
		if err != nil {
			v.fail("ttl is %s; write seconds, such as 60, or a duration, such as 90s, 5m or 24h", quote(text))
		}
		seconds = duration.Seconds()
	}
	if seconds < MinTTL.Seconds() || seconds > MaxTTL.Seconds() {
		v.fail(`ttl is %s, and must be between 1ms and 30 days; write "ttl: 60" for a window of 60 seconds`, quote(text))
		return 0
	}
	return time.Duration(math.Round(seconds*1000)) * time.Millisecond
}

func readBudget(v value) Budget {
	f := v.fields("budget.", budgetKeys...)
	switch {
	case !f["local"].present():
		v.fail(`budget.local is missing; add the requests allowed per trace, such as "local: 20" or "local: unlimited"`)
	case !f["global"].present():
		v.fail(`budget.global is missing; add the untraced requests allowed, such as "global: 50" or "global: unlimited"`)
	}
	return Budget{
		Local:      readLimit(f["local"]),
		Global:     readLimit(f["global"]),
		Total:      readLimit(f["total"]),
		Lifetime:   readLimit(f["lifetime"]),
		Concurrent: readLimit(f["concurrent"]),
	}
}

func readLimit(v value) int64 {
	if !v.present() || v.text() == "unlimited" {
		return Unlimited
	}
	limit, ok := parseInteger(v.text(), 0, MaxBudget)
	if !ok {
		v.fail(`%s is %s; write a whole number from 0 to %d, or "unlimited"`, v.name, quote(v.text()), MaxBudget)
	}
	return limit
}

func readPriority(v value) int {
	if !v.present() {
		return 0
	}
	priority, ok := parseInteger(v.text(), math.MinInt32, math.MaxInt32)
	if !ok {
		v.fail("priority is %s; write a whole number, such as 10", quote(v.text()))
	}
	return int(priority)
}

// readChoice reports whether v is other rather than the default.
func readChoice(v value, byDefault, other string) bool {
	text := v.text()
	if v.present() && text != byDefault && text != other {
		v.fail("%s is %s; write %s or %s", v.name, quote(text), byDefault, other)
	}
	return text == other
}

// readName reads text that is shown in logs, metrics and tables.
func readName(v value) string {
	name := v.text()
	unfit := func(r rune) bool { return !strconv.IsPrint(r) || r == '\uFFFD' }
	switch {
	case !v.present():
	case strings.TrimSpace(name) == "":
		v.fail("%s is empty; give it a name, or remove it", v.name)
	case strings.TrimSpace(name) != name:
		v.fail("%s is %s; remove the space around it", v.name, quote(name))
	case len(name) > maxNameLen:
		v.fail("%s is longer than %d bytes; shorten it", v.name, maxNameLen)
	case strings.ContainsFunc(name, unfit):
		v.fail("%s is %s; use printable characters only, and save the file as UTF-8", v.name, quote(name))
	}
	return name
}

// Numbers are decimal, as in JSON. Programs write a million as 1e+06.
var numberSyntax = regexp.MustCompile(`^[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?$`)

// Three digits after a point may be thousands: 1.000 must not be read as one.
var groupedDigits = regexp.MustCompile(`\.[0-9]{3}$`)

func parseNumber(text string) (float64, bool) {
	number, err := strconv.ParseFloat(text, 64)
	return number, err == nil && numberSyntax.MatchString(text)
}

func parseInteger(text string, lowest, highest float64) (int64, bool) {
	number, ok := parseNumber(text)
	if !ok || groupedDigits.MatchString(text) || number != math.Trunc(number) || number < lowest || number > highest {
		return 0, false
	}
	return int64(number), true
}
