package policy

import (
	"regexp"
	"slices"
	"strings"
)

// tokenSyntax is that of a header's name (RFC 9110), and of a W3C baggage key.
var tokenSyntax = regexp.MustCompile("^[-!#$%&'*+.^_`|~0-9A-Za-z]{1,253}$")

// readPer reads a rule's per. pattern is the rule's own, and is nil only after
// an error.
func readPer(v value, pattern *regexp.Regexp) Per {
	if !v.present() {
		return Per{}
	}
	const forms = "write one of {header: NAME}, {baggage: KEY} and {group: NAME}"
	if v.isScalar() {
		v.fail("per is %s; %s", quote(v.text()), forms)
	}
	f := v.fields("per.", perKeys...)
	given := slices.DeleteFunc(slices.Clone(perKeys), func(key string) bool { return !f[key].present() })
	if len(given) != 1 {
		v.fail("per needs exactly one key; %s", forms)
		return Per{}
	}

	source := f[given[0]]
	name := source.text()
	if given[0] == "group" {
		if pattern.SubexpIndex(name) < 0 {
			source.fail("the pattern has no group named %s; put (?P<%s>...) around the part of matches that names the function", quote(name), name)
		}
		return Per{Group: name}
	}
	if !tokenSyntax.MatchString(name) {
		source.fail("%s is %s; write the name alone, such as x-tenant", source.name, quote(name))
	}
	if given[0] == "baggage" {
		return Per{Baggage: name}
	}
	return Per{Header: strings.ToLower(name)}
}
