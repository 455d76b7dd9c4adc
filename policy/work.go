package policy

import (
	"bytes"
	"io"
	"regexp"
	"unicode/utf8"
)

// The work of a pattern is its steps times the length of the URL. A unit takes some 10 ns
// at worst, and most patterns need a small part of theirs.
const (
	// A pattern is run without a break if its work is at most wholeWork, or if the URL is at
	// most shortURL long. Otherwise it is run in pieces of pieceWork.
	wholeWork = 128 << 10
	shortURL  = 512
	pieceWork = 16 << 10
)

func isOnePiece(url []byte, steps int) bool {
	return len(url) <= shortURL || steps*len(url) <= wholeWork
}

// MatchBriefly is [Policy.Match], but asks goOn before each pattern that it runs. It gives
// up, and done is false, if goOn returns false or if a pattern could take long.
func (p *Policy) MatchBriefly(url []byte, goOn func(work int) bool) (_ *Rule, done bool) {
	return p.ruleAt(p.matcher.first(url, func(pattern *regexp.Regexp, steps int) (found, done bool) {
		done = isOnePiece(url, steps) && goOn(steps*len(url))
		return done && pattern.Match(url), done
	}))
}

// MatchInPieces is [Policy.Match], but asks goOn before each short piece of work. It gives
// up, and done is false, if goOn returns false.
func (p *Policy) MatchInPieces(url []byte, goOn func() bool) (_ *Rule, done bool) {
	return p.ruleAt(p.matcher.first(url, func(pattern *regexp.Regexp, steps int) (found, done bool) {
		if !goOn() {
			return false, false
		}
		if isOnePiece(url, steps) {
			return pattern.Match(url), true
		}
		if prefix, _ := pattern.LiteralPrefix(); !bytes.Contains(url, []byte(prefix)) {
			return false, true
		}
		text := &pieces{rest: url, steps: steps, goOn: goOn}
		found = pattern.MatchReader(text)
		return found, !text.cut
	}))
}

func (p *Policy) ruleAt(index int, done bool) (*Rule, bool) {
	if index < 0 {
		return nil, done
	}
	return &p.Rules[index], done
}

// pieces hands a URL to a pattern rune by rune, and ends early if goOn says so.
type pieces struct {
	rest  []byte
	steps int
	goOn  func() bool
	work  int // since goOn was last asked
	cut   bool
}

func (p *pieces) ReadRune() (r rune, size int, err error) {
	if p.work >= pieceWork && !p.cut {
		p.work, p.cut = 0, !p.goOn()
	}
	if p.cut || len(p.rest) == 0 {
		return 0, 0, io.EOF
	}
	r, size = utf8.DecodeRune(p.rest)
	p.rest, p.work = p.rest[size:], p.work+p.steps
	return r, size, nil
}
