package policy

import (
	"cmp"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode/utf8"
)

// A matcher finds the first of a policy's patterns in a URL.
//
// A regular expression takes up to a microsecond to say no, so running a hundred
// would cost more than the rest of a request. The matcher instead notes, in one
// pass, which runs of three bytes the URL holds. A pattern runs only if the URL
// has the trigrams that any match must contain. The filter may let a pattern
// through in vain, but never holds back one that matches.
type matcher struct {
	patterns []*regexp.Regexp // nil: matches every URL
	steps    []int            // of each pattern's program
	probes   []probe          // in the patterns' order
}

// A probe holds trigrams that all occur in one way of matching a pattern.
type probe struct {
	trigrams [4]trigram
	pattern  int
}

// A trigram is the hash of three bytes, whatever their case.
type trigram uint16

const (
	trigramBits = 12
	// anyTrigram is in every URL. It pads probes.
	anyTrigram trigram = 0
	// maxWays bounds the probes of a pattern with alternatives.
	maxWays = 32
)

// hashTrigram hashes the low three bytes of window.
func hashTrigram(window uint32) trigram {
	return trigram(((window | 0x202020) << 8) * 0x9E3779B1 >> (32 - trigramBits))
}

type trigramSet [1 << trigramBits / 64]uint64

func (s *trigramSet) add(t trigram)      { s[t/64] |= 1 << (t % 64) }
func (s *trigramSet) has(t trigram) bool { return s[t/64]&(1<<(t%64)) != 0 }

func newMatcher(patterns []*regexp.Regexp) matcher {
	var m matcher
	ways := make([][][]trigram, len(patterns))
	users := map[trigram]int{}
	for i, pattern := range patterns {
		tree := trimWildcards(parseTree(pattern.String()))
		if tree.Op == syntax.OpEmptyMatch {
			pattern = nil
		} else if trimmed, err := regexp.Compile(tree.String()); err == nil {
			pattern = trimmed
		}
		steps := 0
		if pattern != nil {
			steps = len(program(pattern.String()).Inst)
		}
		m.patterns, m.steps = append(m.patterns, pattern), append(m.steps, steps)
		ways[i] = requiredTrigrams(tree)
		for _, t := range slices.Concat(ways[i]...) {
			users[t]++
		}
	}
	// The trigrams that the fewest patterns share tell them apart best.
	for i := range patterns {
		for _, way := range ways[i] {
			slices.SortFunc(way, func(a, b trigram) int { return cmp.Or(users[a]-users[b], cmp.Compare(a, b)) })
			p := probe{pattern: i}
			copy(p.trigrams[:], slices.Compact(way))
			m.probes = append(m.probes, p)
		}
	}
	return m
}

// first returns the index of the first pattern found in url, or -1. It calls search for each
// pattern that passes the filter. If search gives up, so does first, and done is false.
func (m *matcher) first(url []byte, search func(pattern *regexp.Regexp, steps int) (found, done bool)) (index int, done bool) {
	if len(m.patterns) > 0 && m.patterns[0] == nil {
		return 0, true
	}
	var present trigramSet
	present.add(anyTrigram)
	var window uint32
	for _, c := range url {
		window = window<<8 | uint32(c)
		present.add(hashTrigram(window))
	}

	tried := -1
	for i := range m.probes {
		p := &m.probes[i]
		if t := &p.trigrams; !present.has(t[0]) || !present.has(t[1]) || !present.has(t[2]) || !present.has(t[3]) || p.pattern == tried {
			continue
		}
		tried = p.pattern
		if m.patterns[tried] == nil {
			return tried, true
		}
		if found, done := search(m.patterns[tried], m.steps[tried]); !done {
			return -1, false
		} else if found {
			return tried, true
		}
	}
	return -1, true
}

// parseTree parses a pattern that is known to compile.
func parseTree(pattern string) *syntax.Regexp {
	tree, err := syntax.Parse(pattern, syntax.Perl)
	if err != nil {
		panic("policy: a compiled pattern does not parse: " + err.Error())
	}
	return tree
}

// program compiles a pattern that is known to compile.
func program(pattern string) *syntax.Prog {
	prog, err := syntax.Compile(parseTree(pattern).Simplify())
	if err != nil {
		panic("policy: a pattern compiled only once: " + err.Error())
	}
	return prog
}

// trimWildcards drops the ".*" that people put around a pattern. Anything that
// may repeat zero times adds nothing to either end of a search but time.
func trimWildcards(tree *syntax.Regexp) *syntax.Regexp {
	parts := []*syntax.Regexp{tree}
	if tree.Op == syntax.OpConcat {
		parts = tree.Sub
	}
	for len(parts) > 0 && parts[0].Op == syntax.OpStar {
		parts = parts[1:]
	}
	for len(parts) > 0 && parts[len(parts)-1].Op == syntax.OpStar {
		parts = parts[:len(parts)-1]
	}
	if len(parts) == 0 {
		return &syntax.Regexp{Op: syntax.OpEmptyMatch}
	}
	return &syntax.Regexp{Op: syntax.OpConcat, Sub: parts}
}

// requiredTrigrams returns the ways to match tree: any text that it matches
// holds every trigram of at least one way.
func requiredTrigrams(tree *syntax.Regexp) [][]trigram {
	switch tree.Op {
	case syntax.OpLiteral:
		return [][]trigram{literalTrigrams(tree)}
	case syntax.OpCapture, syntax.OpPlus:
		return requiredTrigrams(tree.Sub[0])
	case syntax.OpRepeat:
		if tree.Min > 0 {
			return requiredTrigrams(tree.Sub[0])
		}
	case syntax.OpAlternate:
		var ways [][]trigram
		for _, sub := range tree.Sub {
			ways = append(ways, requiredTrigrams(sub)...)
		}
		if len(ways) <= maxWays {
			return ways
		}
	case syntax.OpConcat:
		ways := [][]trigram{nil}
		for _, sub := range tree.Sub {
			tails := requiredTrigrams(sub)
			if len(ways)*len(tails) > maxWays {
				continue
			}
			var longer [][]trigram
			for _, way := range ways {
				for _, tail := range tails {
					longer = append(longer, slices.Concat(way, tail))
				}
			}
			ways = longer
		}
		return ways
	default:
	}
	return [][]trigram{nil}
}

func literalTrigrams(literal *syntax.Regexp) []trigram {
	var trigrams []trigram
	var window uint32
	run := 0
	for _, r := range literal.Rune {
		// Ignoring case, k also matches the Kelvin sign and s the long s.
		foldsBeyondASCII := literal.Flags&syntax.FoldCase != 0 && strings.ContainsRune("kKsS", r)
		if r >= utf8.RuneSelf || foldsBeyondASCII {
			run = 0
			continue
		}
		window = window<<8 | uint32(r)
		run++
		if run >= 3 {
			trigrams = append(trigrams, hashTrigram(window))
		}
	}
	return trigrams
}
