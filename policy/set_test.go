package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
)

func setOf(t testing.TB, files map[string]string) *Set {
	t.Helper()
	var policies []*Policy
	for _, name := range slices.Sorted(maps.Keys(files)) {
		policies = append(policies, mustParse(t, name, oneRule+files[name]))
	}
	slices.Reverse(policies)
	return NewSet(policies...)
}

func describe(s Selection) string {
	if s.Policy == nil {
		return ""
	}
	text := s.Policy.File + " " + s.Function + " " + s.Scope
	for _, tie := range s.Ties {
		text += "tie:" + tie.File
	}
	return strings.TrimSpace(text)
}

func TestSelectCgroup(t *testing.T) {
	set := setOf(t, map[string]string{
		"default": "cgroup: /fn/*",
		"vip":     "cgroup: /fn/vip\nkey: vip\npriority: 1",
		"weak":    "cgroup: /fn/weak\npriority: -1",
		"tied":    "cgroup: ['/fn/t*', '/fn/ti?d']",
		"zexact":  "cgroup: [/fn/v, '/fn/v?']",
		"deep":    "cgroup: /fn/a/*/job\nkey: job",
		"systemd": `cgroup: ['/system.slice/fn\x2d[!x]*.service', '/system.slice/a\x2db.service']`,
	})
	for cgroup, want := range map[string]string{
		"/":                              "",
		"/fn":                            "",
		"/fn/a":                          "default /fn/a",
		"/fn/a/child":                    "",
		"/fn/a/child/job":                "deep job",
		"/fn/vip":                        "vip vip",
		"/fn/v":                          "zexact /fn/v",
		"/fn/vv":                         "default /fn/vv tie:zexact",
		"/fn/weak":                       "default /fn/weak",
		"/fn/tied":                       "default /fn/tied tie:tied",
		`/system.slice/fn\x2da.service`:  `systemd /system.slice/fn\x2da.service`,
		`/system.slice/fn\x2dxa.service`: "",
		`/system.slice/a\x2db.service`:   `systemd /system.slice/a\x2db.service`,
	} {
		if got := describe(set.SelectCgroup(cgroup)); got != want {
			t.Errorf("%s: got %q, want %q", cgroup, got, want)
		}
	}
	for cgroup, want := range map[string]bool{
		"/": true, "/fn": true, "/fn/a": true, "/fn/a/b": true, "/fn/a/b/job": false, "/fn/b": false, "/other": false,
	} {
		if got := set.MaySelectBelow(cgroup); got != want {
			t.Errorf("MaySelectBelow(%s) = %v", cgroup, got)
		}
	}
	if set.HasPods() || new(Set).MaySelectBelow("/") {
		t.Error("a set selects what none of its policies names")
	}
}

func TestSelectPod(t *testing.T) {
	set := setOf(t, map[string]string{
		"teams": "pods: {namespace: 'team-*', keyLabel: app}",
		"paid":  "key: paid\npriority: 1\npods: {labels: {tier: paid, flag: ''}, containers: [app]}",
	})
	paid := map[string]string{"tier": "paid", "flag": ""}
	for _, c := range []struct {
		pod             Pod
		container, want string
	}{
		{Pod{"team-a", "web-1", "web", map[string]string{"app": "shop"}}, "app", "teams team-a/shop team-a"},
		{Pod{"team-a", "web-1", "web", nil}, "app", "teams team-a/web team-a"},
		{Pod{"team-a", "bare", "", nil}, "app", "teams team-a/bare team-a"},
		{Pod{"team-a", "web-1", "web", paid}, "app", "paid paid team-a"},
		{Pod{"other", "web-1", "web", paid}, "sidecar", ""},
		{Pod{"other", "web-1", "web", map[string]string{"tier": "paid"}}, "app", ""},
	} {
		if got := describe(set.SelectPod(c.pod, c.container)); got != c.want {
			t.Errorf("%v %s: got %q, want %q", c.pod, c.container, got, c.want)
		}
	}
}

func BenchmarkSelectCgroup(b *testing.B) {
	files := map[string]string{}
	for i := range 1000 {
		files[fmt.Sprint(i)] = fmt.Sprintf("cgroup: /fn/%d", i)
	}
	set := setOf(b, files)
	for b.Loop() {
		set.SelectCgroup("/fn/999")
	}
}
