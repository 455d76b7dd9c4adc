package policy

import (
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"text/template"
)

// A Starter describes a first policy. It needs Hosts, and either Cgroups or
// what selects pods.
type Starter struct {
	Key     string
	Cgroups []string
	// Namespace and Labels select pods.
	Namespace string
	Labels    map[string]string
	// Hosts are those through which the functions call each other. Each is a
	// name, "*.name" or an address. It may have a scheme and a port.
	Hosts   []string
	Observe bool
}

//go:embed starter.tmpl
var starterTemplate string

// Text returns the commented policy file, which is known to be valid.
func (s Starter) Text() (string, error) {
	pattern, err := hostsPattern(s.Hosts)
	if err != nil {
		return "", err
	}
	form, err := template.New("starter").Funcs(template.FuncMap{
		"scalar": yamlScalar, "list": yamlList, "mapping": yamlMapping,
	}).Parse(starterTemplate)
	if err != nil {
		return "", err
	}
	var text strings.Builder
	if err := form.Execute(&text, struct {
		Starter
		Pattern string
	}{s, pattern}); err != nil {
		return "", err
	}
	if _, fault := parse("", []byte(text.String())); fault != nil {
		return "", errors.New(fault.Message) // There is no file yet, so no line to name.
	}
	return text.String(), nil
}

// hostsPattern returns a pattern for every URL of the hosts, and of no other.
func hostsPattern(hosts []string) (string, error) {
	var patterns []string
	for _, host := range hosts {
		pattern, err := hostPattern(host)
		if err != nil {
			return "", err
		}
		if !slices.Contains(patterns, pattern) {
			patterns = append(patterns, pattern)
		}
	}
	switch len(patterns) {
	case 0:
		return "", errors.New("name a host through which the functions call each other")
	case 1:
		return "^https?://" + patterns[0], nil
	}
	return "^https?://(" + strings.Join(patterns, "|") + ")", nil
}

// hostPattern returns a pattern for a host and the byte that follows it in a URL.
func hostPattern(text string) (string, error) {
	authority := strings.ToLower(strings.TrimSpace(text))
	authority = strings.TrimPrefix(strings.TrimPrefix(authority, "http://"), "https://")
	authority = strings.TrimSuffix(authority, "/")

	host, end := authority, "[:/]"
	if _, err := netip.ParseAddr(authority); err != nil { // An IPv6 address can look as if it had a port.
		name, digits := splitPort([]byte(authority))
		host = string(name)
		switch port, err := strconv.ParseUint(string(digits), 10, 16); {
		case digits == nil:
		case err != nil || port == 0:
			return "", fmt.Errorf("%q has no valid port; write one from 1 to 65535, or leave it out", text)
		case port == 80 || port == 443: // URLs are matched without their default port.
			end = "/"
		default:
			end = fmt.Sprintf(":%d/", port)
		}
	}

	host = canonicalHost(host)
	switch addr, err := netip.ParseAddr(host); {
	case err == nil && addr.Is6() && addr.Zone() == "":
		host = "[" + host + "]"
	case len(host) > maxNameLen || !hostSyntax.MatchString(host):
		return "", fmt.Errorf(`%q is not a host; write one such as api.example.com, "*.example.com" or 10.0.0.7:8000, with no path`, text)
	}
	return strings.Replace(regexp.QuoteMeta(host), `\*`, "[^/]+", 1) + end, nil
}

var (
	plainScalar = regexp.MustCompile(`^[/A-Za-z][-\w./*]*$`)
	// Some YAML readers, such as Helm's, take these for something other than text.
	yamlKeyword = regexp.MustCompile(`(?i)^(null|true|false|yes|no|on|off|y|n)$`)
)

// yamlScalar prefers single quotes, in which a backslash is itself.
func yamlScalar(text string) string {
	switch {
	case plainScalar.MatchString(text) && !yamlKeyword.MatchString(text):
		return text
	case strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }):
		return strconv.Quote(text)
	}
	return "'" + strings.ReplaceAll(text, "'", "''") + "'"
}

func yamlList(texts []string) string {
	if len(texts) == 1 {
		return yamlScalar(texts[0])
	}
	var items []string
	for _, text := range texts {
		items = append(items, yamlScalar(text))
	}
	return "[" + strings.Join(items, ", ") + "]"
}

func yamlMapping(texts map[string]string) string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(texts)) {
		pairs = append(pairs, yamlScalar(name)+": "+yamlScalar(texts[name]))
	}
	return "{" + strings.Join(pairs, ", ") + "}"
}
