package policy

import (
	"path"
	"regexp"
	"strings"
)

// A glob matches one level of a cgroup's path, or a namespace. It differs from
// [path.Match] in two ways: a backslash is itself, since systemd puts them in
// cgroup names (fn\x2da.service), and [!a] negates, as in a shell.
type glob string

var globSpelling = strings.NewReplacer(`\`, `\\`, `[!`, `[^`)

func newGlob(text string) glob { return glob(globSpelling.Replace(text)) }

func isGlob(text string) bool { return strings.ContainsAny(text, "*?[") }

func (g glob) valid() bool {
	_, err := path.Match(string(g), "")
	return err == nil
}

func (g glob) matches(name string) bool {
	ok, _ := path.Match(string(g), name) // Parse has refused invalid globs.
	return ok
}

// globElement finds a star, or what stands for one character.
var globElement = regexp.MustCompile(`\[\^?[^\]]+\]|\\?.`)

// overlaps reports whether some name matches both globs.
func (g glob) overlaps(other glob) bool {
	a, b := globElement.FindAllString(string(g), -1), globElement.FindAllString(string(other), -1)
	// A place is a position in both globs that the start of some name can reach.
	type place struct{ i, j int }
	seen := map[place]bool{}
	var reachesEnd func(i, j int) bool
	reachesEnd = func(i, j int) bool {
		if seen[place{i, j}] {
			return false
		}
		seen[place{i, j}] = true
		moreA, moreB := i < len(a), j < len(b)
		switch {
		case moreA && a[i] == "*", moreB && b[j] == "*":
			// The star ends here, or takes in the other glob's next element.
			return moreA && reachesEnd(i+1, j) || moreB && reachesEnd(i, j+1)
		case moreA && moreB:
			return shareCharacter(glob(a[i]), glob(b[j])) && reachesEnd(i+1, j+1)
		}
		return !moreA && !moreB
	}
	return reachesEnd(0, 0)
}

// shareCharacter reports whether two elements match one character. It tries those
// that they name, and their neighbours, since each range begins at one of them.
func shareCharacter(a, b glob) bool {
	for _, named := range a + b {
		for c := named - 1; c <= named+1; c++ {
			if a.matches(string(c)) && b.matches(string(c)) {
				return true
			}
		}
	}
	return false
}

// levels splits a cgroup's path. The root has none.
func levels(cgroup string) []string {
	return strings.FieldsFunc(cgroup, func(r rune) bool { return r == '/' })
}
