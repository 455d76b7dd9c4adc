package rig

import "fmt"

// CostlyPolicy is Policy with 20 rules ahead of the one that matches every request. Each
// has a budget of 0, and must be run over the whole of a path of letters. The first
// matches a path that ends in a letter, a digit and "!".
func CostlyPolicy(key, cgroup, budget string) string {
	text := fmt.Sprintf("key: %q\ncgroup: %q\nrules:\n", key, cgroup)
	for digits := range 20 {
		text += fmt.Sprintf("  - {matches: '[a-z]{1,8}[0-9]{%d}!$', ttl: 3600, budget: {local: 0, global: 0}}\n", digits+1)
	}
	return text + fmt.Sprintf("  - {matches: '.*', ttl: 3600, budget: {%s}}\n", budget)
}
