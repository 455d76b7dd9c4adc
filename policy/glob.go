package policy

import (
	"path"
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

// levels splits a cgroup's path. The root has none.
func levels(cgroup string) []string {
	return strings.FieldsFunc(cgroup, func(r rune) bool { return r == '/' })
}
