package policy

import (
	"slices"
	"strings"
)

// The keys of each mapping in a policy file.
var (
	policyKeys      = []string{"key", "cgroup", "pods", "priority", "mode", "rules", "skip", "only", "tls", "traces", "traceHeaders", "arrivals", "onAgentDown", "$schema"}
	ruleKeys        = []string{"matches", "ttl", "budget", "counter", "per"}
	budgetKeys      = []string{"local", "global", "total", "lifetime", "concurrent"}
	perKeys         = []string{"header", "baggage", "group"}
	podKeys         = []string{"namespace", "labels", "containers", "keyLabel"}
	destinationKeys = []string{"ports", "cidrs"}
	tlsKeys         = []string{"inspect"}
)

// suggestKey returns the fix for a key that is not among known.
func suggestKey(key string, known []string) string {
	if key == "traceRateLimitOptions" {
		return "move its key and rules to the top level, beside cgroup"
	}
	for _, home := range []struct {
		keys  []string
		place string
	}{
		{policyKeys, "at the top level"},
		{ruleKeys, "in an entry of rules"},
		{budgetKeys, "under a rule's budget"},
		{perKeys, "under a rule's per"},
		{podKeys, "under pods"},
		{destinationKeys, "under skip or only"},
		{tlsKeys, "under tls"},
	} {
		if slices.Contains(home.keys, key) {
			return "it belongs " + home.place + ": check the indentation"
		}
	}
	if name, _, ok := strings.Cut(key, ":"); ok && slices.Contains(known, name) {
		return "put a space after the colon"
	}

	best, bestDistance := "", min(3, len(key)/2+1)
	for _, candidate := range known {
		if d := editDistance(strings.ToLower(key), strings.ToLower(candidate)); d < bestDistance {
			best, bestDistance = candidate, d
		}
	}
	if best != "" {
		return "did you mean " + quote(best) + "?"
	}
	return "the keys here are " + strings.TrimSuffix(strings.Join(known, ", "), ", $schema")
}

// editDistance is the Levenshtein distance between a and b, in bytes.
func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			substitute := diagonal
			if a[i] != b[j] {
				substitute++
			}
			diagonal = row[j+1]
			row[j+1] = min(substitute, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
