package policy

import (
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Kubernetes' own syntax. A selector outside it could never select a pod.
var (
	namespaceGlobSyntax = regexp.MustCompile(`^[-a-z0-9*?\[\]!^]+$`)
	containerSyntax     = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$`)
	labelNameSyntax     = regexp.MustCompile(`^([-a-z0-9.]{1,253}/)?\w([-\w.]{0,61}\w)?$`)
	labelValueSyntax    = regexp.MustCompile(`^(\w([-\w.]{0,61}\w)?)?$`)
)

// attemptedList finds several paths that YAML has read as one, as it does the
// entries of a list with uneven indentation, or with no space after the dash.
var attemptedList = regexp.MustCompile(`[{}]|, |[, ]/| - |^-/`)

func (p *Policy) readCgroups(v value) {
	for _, item := range v.list(MaxListLen) {
		if cgroup := readCgroup(item); !slices.Contains(p.Cgroups, cgroup) {
			p.Cgroups = append(p.Cgroups, cgroup)
			p.selectorLines = append(p.selectorLines, item.line)
		}
	}
	if len(p.Cgroups) == 0 {
		v.fail("cgroup is an empty list; name a path, such as /functions/checkout")
	}
}

// readCgroup refuses the paths that could only be waited for in vain.
func readCgroup(v value) string {
	text := v.text()
	clean := path.Clean("/" + text)
	switch below, mounted := strings.CutPrefix(clean+"/", "/sys/fs/cgroup/"); {
	case text == "" || len(text) > maxPatternLen:
		v.fail("cgroup is %s; name a path, such as /functions/checkout", quote(text))
	case strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) || r == '\uFFFD' }):
		v.fail("cgroup is %s; use printable characters only, and save the file as UTF-8", quote(text))
	case strings.TrimSpace(text) != text:
		v.fail("cgroup is %s; remove the space around it", quote(text))
	case mounted:
		v.fail("cgroup paths begin at the cgroup v2 root; write %s", quote(path.Clean("/"+strings.TrimPrefix(below, "unified/"))))
	case strings.HasPrefix(text, "0::"):
		v.fail("cgroup is %s; write %s", quote(text), quote(text[len("0::"):]))
	case slices.Contains(strings.Split(text, "/"), ".."):
		v.fail(`cgroup is %s; write the path from the cgroup v2 root, without ".."`, quote(text))
	case strings.Contains(text, "**"):
		v.fail(`cgroup is %s, but "**" is not supported; descendants are always included, and "*" matches within one level`, quote(text))
	case attemptedList.MatchString(text):
		v.fail("cgroup is %s; to name several, write a list: [/functions/a, /functions/b]", quote(text))
	case slices.ContainsFunc(levels(clean), func(level string) bool { return !newGlob(level).valid() }):
		v.fail("cgroup is %s, which is not a valid glob; close each [ with ]", quote(text))
	}
	return clean
}

func (p *Policy) readPods(v value) {
	f := v.fields("pods.", podKeys...)
	selector := &PodSelector{Namespace: "*"}
	p.Pods, p.selectorLines = selector, []int{v.line}

	if namespace := f["namespace"]; namespace.present() {
		selector.Namespace = namespace.text()
		if !namespaceGlobSyntax.MatchString(selector.Namespace) || !newGlob(selector.Namespace).valid() {
			namespace.fail(`pods.namespace is %s; write one lower-case name, or a glob such as "team-*"`, quote(selector.Namespace))
		}
	}
	selector.Labels = readLabels(f["labels"])
	if !f["namespace"].present() && len(selector.Labels) == 0 {
		v.fail(`pods needs a namespace or labels; write namespace: "*" to select every pod`)
	}

	for _, item := range f["containers"].list(MaxListLen) {
		if !containerSyntax.MatchString(item.text()) {
			item.fail("%s is not a container's name; copy it from the pod's spec", quote(item.text()))
		}
		selector.Containers = append(selector.Containers, item.text())
	}
	slices.Sort(selector.Containers)
	selector.Containers = slices.Compact(selector.Containers)

	if keyLabel := f["keyLabel"]; keyLabel.present() {
		selector.KeyLabel = keyLabel.text()
		if p.Key != "" {
			keyLabel.fail("key and pods.keyLabel both name the function; remove one")
		} else if !labelNameSyntax.MatchString(selector.KeyLabel) {
			keyLabel.fail("pods.keyLabel is %s; write a label's name, such as app.kubernetes.io/name", quote(selector.KeyLabel))
		}
	}
}

func readLabels(v value) map[string]string {
	entries := v.entries(0)
	if len(entries) == 0 {
		return nil
	}
	if len(entries) > MaxListLen {
		v.fail("pods.labels has %d entries; keep it to %d", len(entries), MaxListLen)
	}
	labels := make(map[string]string)
	for _, e := range slices.Backward(entries) {
		if e.key == "matchLabels" || e.key == "matchExpressions" {
			v.doc.fail(e.line, `pods.labels is not a Kubernetes selector; write each "name: value" directly under it`)
		}
		label := v.doc.value(e.node, "the label "+quote(e.key), e.line)
		if !labelNameSyntax.MatchString(e.key) || !labelValueSyntax.MatchString(label.text()) {
			label.fail(`no pod can have the label %s; write the exact "name: value", with no glob`, quote(e.key+": "+label.text()))
		}
		labels[e.key] = label.text()
	}
	return labels
}
