package policy

import (
	"fmt"
	"regexp"
	"strings"
)

// notations are the other ways in which people write patterns. Most such patterns
// are valid RE2 too, and match nothing. Each rewrite returns its argument
// unchanged unless it sees clear signs of its notation.
var notations = []struct {
	name    string
	rewrite func(string) string
}{
	{"a string of a programming language", fromStringLiteral},
	{"a regular expression between delimiters", fromDelimited},
	{"a location of nginx", replacer(`^~\s+`, "")},
	{"a location of nginx", replacer(`^~\*\s+`, "(?i)")},
	{"a string with its backslashes doubled", replacer(`\\+\\([^\\])`, `\$1`)},
	{"a pattern for grep or sed", fromBasic},
	{"a pattern for SQL's LIKE", fromLike},
	{"a pattern for Lua", replacer(`%([-.?])`, `\$1`)},
	{"a route with parameters", replacer(`/(:[A-Za-z_]\w*|\{[A-Za-z_]\w*\}|<[A-Za-z_][\w:]*>)`, "/[^/]+")},
	{"a glob", fromGlob},
	{"a list", replacer(`\s*,\s+|\s+\|\s+`, "|")},
}

// otherNotation says which notation pattern seems to be in, and how to write it
// in RE2. It returns "" if there is no sign of one.
func otherNotation(pattern string) string {
	first := ""
	for _, notation := range notations {
		rewritten := notation.rewrite(pattern)
		if rewritten != pattern && first == "" {
			first = notation.name
		}
		pattern = rewritten
	}
	if _, err := regexp.Compile(pattern); first == "" || err != nil {
		return ""
	}
	return fmt.Sprintf("the pattern looks like %s; in RE2, write '%s', with the single quotes", first, strings.ReplaceAll(pattern, "'", "''"))
}

func replacer(pattern, replacement string) func(string) string {
	sign := regexp.MustCompile(pattern)
	return func(text string) string { return sign.ReplaceAllString(text, replacement) }
}

var stringLiteral = regexp.MustCompile(`^(?:(?:new )?[\w.:]+\()?[r@]?["'](.+?)["'](?:, *["']([a-z]*)["'])?\)?$`)

// fromStringLiteral reads r"a", new RegExp("a", "i") and the like.
func fromStringLiteral(pattern string) string {
	parts := stringLiteral.FindStringSubmatch(pattern)
	if parts == nil {
		return pattern
	}
	return withFlags(parts[1], parts[2])
}

var (
	slashed   = regexp.MustCompile(`^(?:m|qr)?/((?:\\.|\[[^\]]*\]|[^/\\])+)/([dgimsuvy]*)$`)
	delimited = regexp.MustCompile(`^(?:#(.+)#|~(.+)~|@(.+)@|(?:%r|qr|m)\{(.+)\})([imsux]*)$`)
	// A path also stands between slashes, as /billing/ and /assets/img do. So a
	// literal needs one of the usual sets of flags, or something that no path has.
	usualFlags = regexp.MustCompile(`^(g|ig|g?im?s?u?|gm)$`)
	notAPath   = regexp.MustCompile(`^\^|\$$|\\/`)
)

// fromDelimited reads the literals of JavaScript, Perl, PHP and Ruby.
func fromDelimited(pattern string) string {
	if parts := delimited.FindStringSubmatch(pattern); parts != nil {
		return withFlags(strings.Join(parts[1:5], ""), parts[5])
	}
	parts := slashed.FindStringSubmatch(pattern)
	if parts == nil || !usualFlags.MatchString(parts[2]) && !notAPath.MatchString(parts[1]) {
		return pattern
	}
	return withFlags(strings.ReplaceAll(parts[1], `\/`, "/"), parts[2])
}

// withFlags keeps the one flag that matters in a search of a single line.
func withFlags(pattern, flags string) string {
	if strings.Contains(flags, "i") {
		return "(?i)" + pattern
	}
	return pattern
}

// fromBasic reads POSIX's basic syntax, in which \| separates alternatives.
func fromBasic(pattern string) string {
	if !strings.Contains(pattern, `\|`) {
		return pattern
	}
	return strings.NewReplacer(`\|`, "|", `\(`, "(", `\)`, ")").Replace(pattern)
}

// fromLike goes by a final %, which cannot begin an escape of a URL.
func fromLike(pattern string) string {
	if !strings.HasSuffix(pattern, "%") || regexpSign.MatchString(pattern) {
		return pattern
	}
	return strings.ReplaceAll(regexp.QuoteMeta(pattern), "%", ".*")
}

var (
	// A final "/*" is no sign of a glob, since it works as RE2 too.
	globSign   = regexp.MustCompile(`^\*|\*\*|[-/]\*[^$]|\{[-\w.]*[A-Za-z][-\w.]*(,[-\w.]+)+\}`)
	regexpSign = regexp.MustCompile(`[\\(\[+|]`)
	globPart   = regexp.MustCompile(`\.?\*+|\{[^{}]*\}|[.?]`)
)

func fromGlob(pattern string) string {
	if !globSign.MatchString(pattern) || regexpSign.MatchString(pattern) {
		return pattern
	}
	return globPart.ReplaceAllStringFunc(pattern, func(part string) string {
		switch {
		case strings.HasSuffix(part, "*"):
			return ".*"
		case strings.HasPrefix(part, "{"):
			return "(" + strings.ReplaceAll(regexp.QuoteMeta(strings.Trim(part, "{}")), ",", "|") + ")"
		}
		return `\` + part
	})
}

// placeholder finds what a shell, envsubst or a template should have filled in.
var placeholder = regexp.MustCompile(`\$\{\w+\}|\$[A-Z_]{2,}|\{\{.*\}\}`)
