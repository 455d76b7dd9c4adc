package policy

import "testing"

func TestTiesAreForeseen(t *testing.T) {
	for _, c := range []struct {
		a, b string
		tie  bool
	}{
		{"cgroup: /fn/*", "cgroup: /fn/v*", true},
		{"cgroup: /fn/a*", "cgroup: /fn/*z", true},
		{"cgroup: /*/a", "cgroup: [/other, /fn/*]", true},
		{"cgroup: '/fn/[a-m]?'", "cgroup: '/fn/[!a-l]x'", true},
		{`cgroup: '/fn\x2d*'`, `cgroup: '/fn?x2da*'`, true},
		{"cgroup: '/fn/[a-m]*'", "cgroup: '/fn/[n-z]*'", false},
		{"cgroup: /fn/*.service", "cgroup: /fn/*.scope", false},
		{"cgroup: '/fn/?'", "cgroup: '/fn/??*'", false},
		{"cgroup: /fn/*", "cgroup: /fn/*/job", false},
		{"cgroup: /fn/*", "cgroup: /fn/v", false},
		{"cgroup: /fn/*", "cgroup: /fn/v*\npriority: 1", false},
		{"cgroup: /*", "pods: {namespace: '*'}", false},
		{"pods: {namespace: 'team-*'}", "pods: {namespace: team-a}", true},
		{"pods: {namespace: shop}", "pods: {labels: {app: a}}", true},
		{"pods: {namespace: 'team-*'}", "pods: {namespace: shop}", false},
		{"pods: {labels: {app: a}}", "pods: {labels: {app: b}}", false},
		{"pods: {namespace: a, containers: [x, y]}", "pods: {namespace: a, containers: y}", true},
		{"pods: {namespace: a, containers: x}", "pods: {namespace: a, containers: y}", false},
		{"pods: {namespace: a}", "pods: {namespace: a, containers: y}", true},
		{"pods: {namespace: a}", "pods: {namespace: a, containers: istio-proxy}", false},
	} {
		for _, files := range []map[string]string{{"1": c.a, "2": c.b}, {"1": c.b, "2": c.a}} {
			got := setOf(t, files).Ties()
			if c.tie != (len(got) == 1) || c.tie && (got[0].File != "2" || got[0].Line != 2) {
				t.Errorf("%q: got %v", files, got)
			}
		}
	}
}
