package policy

import (
	"fmt"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
)

// Warnings returns what is valid in p but unlikely to do what its author meant:
// patterns in another notation, and rules that no request can meet, that HTTPS hides
// requests from, or that look like exemptions and spend another rule's budgets.
func (p *Policy) Warnings() []*Error {
	var warnings []*Error
	for i, rule := range p.Rules {
		if message := p.ruleWarning(i); message != "" {
			warnings = append(warnings, &Error{File: p.File, Line: rule.Line, Message: message})
		}
	}
	return warnings
}

func (p *Policy) ruleWarning(i int) string {
	rule := p.Rules[i]
	for j, earlier := range p.Rules[:i] {
		if p.matcher.patterns[j] == nil || earlier.Matches == rule.Matches {
			return fmt.Sprintf("no request reaches this rule, because the one on line %d matches first; put the narrower rule first", earlier.Line)
		}
	}
	if unfilled := placeholder.FindString(rule.Matches); unfilled != "" {
		return fmt.Sprintf("the pattern holds %q, but nothing fills in variables; write the value itself", unfilled)
	}
	if advice := otherNotation(rule.Matches); advice != "" {
		return advice
	}
	if defaultPortPattern.MatchString(rule.Matches) {
		return "URLs are matched without their default port; remove :80 or :443 from the pattern"
	}
	if j := p.spentByExemption(rule); j >= 0 {
		return fmt.Sprintf("this rule has no limit, but its requests spend the budgets of the one on line %d; give it a counter of its own", p.Rules[j].Line)
	}
	if slices.Contains(secretHeaders, rule.Per.Header) {
		return fmt.Sprintf("the value of per is shown in logs and refusals, and %s holds a secret; use a header that names the function", rule.Per.Header)
	}
	prog := program(rule.Matches)
	canMatch := func(shape string) bool { return canMatchShape(prog, shape) }
	inspected := slices.ContainsFunc(p.Inspect, func(host string) bool {
		if strings.Contains(host, ":") {
			host = "[" + host + "]"
		}
		host = strings.Replace(host, "*", anyHost, 1)
		return canMatch("https://"+host+"/"+anyPath) || canMatch("https://"+host+":"+anyHost+"/"+anyPath)
	})
	switch {
	case inspected || canMatch("http://"+anyHost+"/"+anyPath):
		return ""
	case canMatch("https://" + anyHost + "/"):
		if rule.Budget.Local == Unlimited && rule.Budget.Lifetime == Unlimited {
			return ""
		}
		if !p.IgnoreArrivals {
			return "this rule matches only HTTPS that is not inspected, so it charges each connection once, as untraced, " +
				"and a traced call only if it reaches a guarded function; add the host to tls.inspect to count every request"
		}
		return "this rule matches only HTTPS that is not inspected, so it charges each connection once, as untraced; " +
			"add the host to tls.inspect to count requests by trace"
	case canMatch("https://" + anyHost + "/" + anyPath):
		return "this rule can only match inside HTTPS that is not inspected, so it never will; add the host to tls.inspect"
	case !canMatch("http://"+anyHost+"/"+anyText) && !canMatch("https://"+anyHost+"/"+anyText):
		return "this rule matches no URL; patterns are searched in scheme://host/path?query, with the host in lower case"
	}
	return ""
}

var secretHeaders = []string{"authorization", "proxy-authorization", "cookie", "apikey", "api-key", "x-api-key"}

var defaultPortPattern = regexp.MustCompile(`http(s\?)?://[^/]*:80/|https\??://[^/]*:443/`)

// spentByExemption returns the index of a limited rule that shares its counts
// with rule, if rule itself limits nothing. Otherwise it returns -1.
func (p *Policy) spentByExemption(rule Rule) int {
	none := Budget{Unlimited, Unlimited, Unlimited, Unlimited, Unlimited}
	if rule.Budget != none {
		return -1
	}
	return slices.IndexFunc(p.Rules, func(other Rule) bool {
		return other.Budget != none && other.Counter == rule.Counter && other.TTL == rule.TTL
	})
}

// A shape stands for a family of URLs. Each of its bytes stands for itself, but
// for these, which stand for any number of characters.
const (
	anyHost = "\x01" // of a host and port
	anyPath = "\x02" // of a path and query that hold no other URL
	anyText = "\x03"
)

// A position is how far a pattern and a shape have got through the same URL.
type position struct {
	pc         uint32
	offset     int
	afterColon bool
}

// canMatchShape reports whether prog is found in some URL of the shape. It takes
// word boundaries for granted, so it errs towards yes.
func canMatchShape(prog *syntax.Prog, shape string) bool {
	seen := map[position]bool{}
	var queue []position
	visit := func(at position) {
		if !seen[at] {
			seen[at] = true
			queue = append(queue, at)
		}
	}
	for offset := range len(shape) + 1 {
		visit(position{pc: uint32(prog.Start), offset: offset})
	}
	for len(queue) > 0 {
		at := queue[0]
		queue = queue[1:]
		wild := at.offset < len(shape) && shape[at.offset] < ' '
		if wild && (!at.afterColon || shape[at.offset] != anyHost[0]) { // No host ends in a colon.
			visit(position{at.pc, at.offset + 1, at.afterColon})
		}
		inst := &prog.Inst[at.pc]
		next := at
		next.pc = inst.Out

		switch inst.Op {
		case syntax.InstMatch:
			return true
		case syntax.InstFail:
		case syntax.InstAlt, syntax.InstAltMatch:
			visit(next)
			next.pc = inst.Arg
			visit(next)
		case syntax.InstCapture, syntax.InstNop:
			visit(next)
		case syntax.InstEmptyWidth:
			op := syntax.EmptyOp(inst.Arg)
			begins, ends := op&(syntax.EmptyBeginText|syntax.EmptyBeginLine) != 0, op&(syntax.EmptyEndText|syntax.EmptyEndLine) != 0
			if (!begins || at.offset == 0) && (!ends || at.offset == len(shape)) {
				visit(next)
			}
		default:
			if at.offset == len(shape) {
				break
			}
			if !wild {
				next.offset++
			}
			for c := '!'; c <= '~'; c++ {
				if fits(shape[at.offset:at.offset+1], c, at.afterColon) && inst.MatchRune(c) {
					next.afterColon = c == ':'
					visit(next)
				}
			}
		}
	}
	return false
}

// fits reports whether c can stand at one place of a shape.
func fits(place string, c rune, afterColon bool) bool {
	switch place {
	case anyHost:
		return strings.ContainsRune("abcdefghijklmnopqrstuvwxyz0123456789-._:[]", c)
	case anyPath:
		return c != '/' || !afterColon
	case anyText:
		return true
	}
	return rune(place[0]) == c
}
