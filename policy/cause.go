package policy

import (
	"regexp"
	"slices"
	"strings"

	"github.com/goccy/go-yaml/ast"
)

var (
	quotedOrComment = regexp.MustCompile(`"(\\.|[^"\\])*"|'[^']*'|(^|\s)#.*`)
	anyKey          = strings.Join(slices.Concat(policyKeys, ruleKeys, budgetKeys, perKeys, podKeys, destinationKeys, tlsKeys), "|")
)

// slips are mistakes that YAML reads as something else, so that the usual error would name
// the wrong cause. sign is the pattern that finds one, and message may refer to its groups.
var slips = []struct {
	sign    *regexp.Regexp
	message string
}{
	{
		regexp.MustCompile(`^\s*((export\s+)?(const|let|var)\s[^=]*=|export\s+default|return\b)|^\s*([\w.]+\s*=)\s*[{\[]`),
		`"$1$4" is program code, such as JavaScript; keep only the object, from its { to its }`,
	},
	{
		regexp.MustCompile(`^[^:]*[}\]]\s*(\)?;|\)|as const;?)\s*$|^\s*\{.*\}\s*(\)?;)\s*$`),
		`the "$1$2" after the object is program code, such as JavaScript; remove it`,
	},
	{
		regexp.MustCompile(`^\s*/\*(\s|\*|$)|\s/\*\s.*\*/`),
		"/* does not begin a comment; remove it, or use # in YAML",
	},
	{
		regexp.MustCompile(`(?:^\s*(?:- +)?|[{,]\s*)(` + anyKey + `):[^\s\x{a0}]`),
		`YAML needs a space after "$1:"; put one after the colon`,
	},
	{
		regexp.MustCompile(`(?:^\s*(?:- +)?|[{,]\s+|\{)(` + anyKey + `)\s*=`),
		`YAML has no "="; write "$1: " before the value`,
	},
}

// nameSlip replaces the document's error, if the text has a slip that explains it
// better. It never makes a valid file invalid.
func (d *document) nameSlip() {
	if d.err == nil {
		return
	}
	for i, line := range strings.Split(d.text, "\n") {
		line = quotedOrComment.ReplaceAllStringFunc(line, func(part string) string {
			if part[0] == '"' || part[0] == '\'' {
				return `""`
			}
			return ""
		})
		for _, slip := range slips {
			if at := slip.sign.FindStringSubmatchIndex(line); at != nil {
				d.err = nil
				d.fail(i+1, "%.200s", slip.sign.ExpandString(nil, slip.message, line, at))
				return
			}
		}
	}
}

// checkWrapper refuses a file whose top value holds a policy, and is not one.
func checkWrapper(top value) {
	if _, isList := top.node.(*ast.SequenceNode); isList {
		if items := top.list(MaxRules); len(items) > 0 && items[0].has("matches") {
			top.fail(`the file is a list of rules; put them under "rules:", and add cgroup or pods beside it`)
		}
		top.fail(`the file is a list, and must be one policy; remove the [ ] around it or the "- " before it, and give each policy a file of its own`)
	}
	switch {
	case top.has("apiVersion") || top.has("kind"):
		top.fail("the file is a Kubernetes object, such as a ConfigMap; each entry of a ConfigMap's data is a policy, so save that text alone")
	case top.has("policies"):
		top.fail("the file looks like the chart's values; each entry of policies is a policy, so save that entry alone")
	}
}

// has reports whether v is a mapping with this key.
func (v value) has(key string) bool {
	_, isMapping := v.node.(*ast.MappingNode)
	return isMapping && slices.ContainsFunc(v.entries(0), func(e entry) bool { return e.key == key })
}
