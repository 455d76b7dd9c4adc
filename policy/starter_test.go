package policy

import (
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func starterPolicy(t *testing.T, s Starter) *Policy {
	t.Helper()
	text, err := s.Text()
	must(t, err)
	p := mustParse(t, "starter.yaml", text)
	must(t, validateBySchema(compileSchema(t), text))
	if warnings := p.Warnings(); len(warnings) > 0 {
		t.Errorf("%v, in:\n%s", warnings, text)
	}
	return p
}

func TestTheStarterMatchesItsHostsAndNoOthers(t *testing.T) {
	p := starterPolicy(t, Starter{Cgroups: []string{"/a"}, Hosts: []string{
		"Gateway.Example.", "*.fn.example", "http://kong:8000/", "https://secure.example:443", "10.0.0.7", "fd00:0::1", "[fd00::2]:81",
	}})
	for url, want := range map[string]bool{
		"https://gateway.example/": true, "http://gateway.example:8080/a": true, "https://a.b.fn.example/": true,
		"http://kong:8000/a": true, "https://secure.example/": true, "http://10.0.0.7/": true,
		"http://[fd00::1]:8080/": true, "http://[fd00::2]:81/": true,

		"https://gateway.example.org/": false, "https://my-gateway.example/": false, "https://gatewayxexample/": false,
		"https://fn.example/": false, "http://other/a.fn.example/": false, "http://other/?to=https://gateway.example/": false,
		"http://kong:8001/": false, "http://kong/": false, "https://secure.example:6543/": false, "http://10.0.0.70/": false,
	} {
		if got := p.Match([]byte(url)) != nil; got != want {
			t.Errorf("%s: matched is %v", url, got)
		}
	}
}

func TestTheStarterKeepsNamesAsTheyWereGiven(t *testing.T) {
	cgroups := []string{`/system.slice/fn\x2d*.service`, "/fn/[a-c]", "/it's #1"}
	p := starterPolicy(t, Starter{Key: "null", Cgroups: cgroups, Hosts: []string{"a"}, Observe: true})
	if p.Key != "null" || !slices.Equal(p.Cgroups, cgroups) || !p.Observe {
		t.Errorf("got %+v", p)
	}
	labels := map[string]string{"version": "1.10", "app.kubernetes.io/name": "on", "flag": ""}
	p = starterPolicy(t, Starter{Namespace: "*", Labels: labels, Hosts: []string{"a"}})
	if p.Pods.Namespace != "*" || !maps.Equal(p.Pods.Labels, labels) || p.Observe {
		t.Errorf("got %+v", p.Pods)
	}
}

func TestWhatANewUserSeesFirstHasTheStartersBudgets(t *testing.T) {
	want := starterPolicy(t, Starter{Cgroups: []string{"/a"}, Hosts: []string{"a"}}).Rules[0]
	read := func(file string) string {
		data, err := os.ReadFile("../" + file)
		must(t, err)
		return string(data)
	}
	shown := map[string]string{}
	for _, name := range []string{"checkout", "gateway", "https", "kubernetes", "observe-everything", "shared-process"} {
		shown[name] = read("examples/" + name + ".yaml")
	}
	for _, page := range []string{"README.md", "docs/policy.md", "docs/kubernetes.md"} {
		shown[page] = policiesIn(t, page, fencedBlock.FindStringSubmatch(read(page))[1])[0]
	}
	commented := regexp.MustCompile(`(?m)(^#   .*\n)+`).FindString(read("deploy/helm/values.yaml"))
	shown["the chart"] = policiesIn(t, "the chart", strings.ReplaceAll("\n"+commented, "\n#   ", "\n"))[0]

	for name, text := range shown {
		p := mustParse(t, name, text)
		if got := p.Rules[0]; got.Budget != want.Budget || got.TTL != want.TTL || !p.ReceivedTraces {
			t.Errorf("%s differs from the starter:\n%s", name, text)
		}
	}
}
