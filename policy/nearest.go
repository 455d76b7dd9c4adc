package policy

import (
	"slices"
	"strings"
)

// Nearest returns the name that was most likely meant, of at least one. A name
// that holds what was typed, as a path holds its last part, comes first.
func Nearest(typed string, names []string) string {
	typed = strings.ToLower(typed)
	holding := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !strings.Contains(strings.ToLower(name), typed) })
	if len(holding) > 0 {
		names = holding
	}
	return slices.MinFunc(names, func(a, b string) int {
		return editDistance(typed, strings.ToLower(a)) - editDistance(typed, strings.ToLower(b))
	})
}
