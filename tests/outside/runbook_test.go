//go:build outside

package outside

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goccy/go-yaml"

	"egress-guard/tests/rig"
)

// runbookTrace is the trace id that the runbook's commands name.
const runbookTrace rig.Trace = "96735db5354b94a58ba12eaf6ec69843"

// readRunbook returns the text under each heading of the runbook, by the heading's anchor.
func readRunbook(t *testing.T) map[string]string {
	page, err := os.ReadFile("../../docs/runbook.md")
	rig.Check(t, err)
	sections := make(map[string]string)
	for _, section := range regexp.MustCompile(`(?m)^#+ `).Split(string(page), -1)[1:] {
		heading, text, _ := strings.Cut(section, "\n")
		sections[strings.NewReplacer(" ", "-", ",", "").Replace(strings.ToLower(heading))] = text
	}
	return sections
}

func TestEachAlertLinksToItsPartOfTheRunbook(t *testing.T) {
	t.Parallel()
	var file struct {
		Groups []struct {
			Rules []struct {
				Alert       string
				Annotations map[string]string
			}
		}
	}
	text, err := os.ReadFile(monitoringDir + "alerts.yaml")
	rig.Check(t, err)
	rig.Check(t, yaml.Unmarshal(text, &file))

	sections := readRunbook(t)
	for _, rule := range file.Groups[0].Rules {
		if rule.Alert == "" {
			continue
		}
		page, anchor, _ := strings.Cut(rule.Annotations["runbook_url"], "#")
		rig.Equal(t, "the page of "+rule.Alert, page, "docs/runbook.md")
		wantText(t, sections["runbook"], "[`"+rule.Alert+"`](#"+anchor+")")
	}
	for _, text := range sections {
		for _, link := range regexp.MustCompile(`\]\(#([^)]+)\)`).FindAllStringSubmatch(text, -1) {
			rig.Equal(t, "the runbook has the heading "+link[1], sections[link[1]] != "", true)
		}
	}
}

func TestTheRunbooksCommandsStopALoopAndLetTheFunctionGo(t *testing.T) {
	t.Parallel()
	for _, place := range []string{"on-a-host", "on-kubernetes"} {
		t.Run(place, func(t *testing.T) {
			t.Parallel()
			node := rig.NewNode(t)
			node.Policy("checkout.yaml", rig.Policy("checkout", "/fn/checkout", "local: 4, global: 3"))
			api, checkout := node.Remote().Serve(80, nil), node.Function("/fn/checkout")
			agent := node.Start()
			operator := newOperator(t, node, place)
			refusedBy := func(id rig.Trace) string { return rig.Refused(t, checkout.Get(api.URL, id)).Budget }

			rig.Equal(t, "traced calls", checkout.Admitted(6, api.URL+"/pay", runbookTrace), 4)
			agent.AwaitOutput("request refused")
			wantText(t, operator.follow("find-the-loop"), string(runbookTrace), "6/4", "local budget of 4", "/pay")

			rig.Equal(t, "untraced calls", checkout.Admitted(5, api.URL+"/stock", rig.Untraced), 3)
			wantText(t, operator.follow("a-function-has-outgrown-a-budget"), "global, 5 of 3", "/stock", "PEAK")

			operator.follow("stop-it")
			rig.Equal(t, "a new trace is refused by", refusedBy(rig.NewTrace()), "blocked")
			wantText(t, operator.follow("a-block-was-left-in-place"), "BLOCKED", "until")

			operator.follow("let-the-fixed-function-go")
			rig.Equal(t, "untraced calls after the fix", checkout.Admitted(5, api.URL, rig.Untraced), 3)
			rig.Equal(t, "traced calls after the fix", checkout.Admitted(6, api.URL, runbookTrace), 4)

			if place == "on-kubernetes" {
				operator.follow("reach-every-node")
				rig.Equal(t, "a new trace is refused by", refusedBy(rig.NewTrace()), "blocked")
				wantText(t, operator.follow("set-up-the-alerts-and-the-dashboard"), "runbook_url: https://wiki.example.com/egress-guard/runbook#a-loop-was-stopped")
				delete(operator.unread, "on-a-host")
				for anchor, text := range operator.unread {
					rig.Equal(t, "commands that were not run, under "+anchor, commandsIn(text), "")
				}
			}
		})
	}
}

func TestTheRunbookStopsAFunctionInObserveMode(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy("checkout.yaml", rig.Policy("checkout", "/fn/checkout", "local: 4, global: 3", "mode: observe"))
	api, checkout := node.Remote().Serve(80, nil), node.Function("/fn/checkout")
	agent := node.Start()
	operator := newOperator(t, node, "on-a-host")

	rig.Equal(t, "calls that went out", checkout.Admitted(6, api.URL, runbookTrace), 6)
	agent.AwaitOutput("request would be refused")
	wantText(t, operator.follow("find-the-loop"), string(runbookTrace), "6/4")
	operator.follow("stop-it")
	rig.Equal(t, "the trace is refused by", rig.Refused(t, checkout.Get(api.URL, runbookTrace)).Budget, "blocked")
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

// An operator pastes the runbook's commands into a shell on a node.
type operator struct {
	t    *testing.T
	node *rig.Node
	env  []string
	// setup has the commands that reach the agent, and unread the sections not yet followed.
	setup  string
	unread map[string]string
}

// newOperator gives the shell the real egress-guard, and stand-ins for sudo and
// kubectl. The kubectl knows one pod, made from the chart's DaemonSet.
func newOperator(t *testing.T, node *rig.Node, place string) *operator {
	standIns, err := filepath.Abs("testdata/runbook")
	rig.Check(t, err)
	bin := filepath.Join(node.Dir, "bin")
	rig.Check(t, os.Mkdir(bin, 0o755))
	rig.Check(t, os.Symlink(rig.Binary(t), filepath.Join(bin, "egress-guard")))

	o := &operator{t: t, node: node, unread: readRunbook(t)}
	o.env = append(node.Command().Env, "PATH="+bin+":"+standIns+":"+os.Getenv("PATH"))
	o.env = append(o.env, chartPod(t)...)
	o.setup = o.take(place)
	return o
}

// follow runs the commands under a heading, which must all succeed, and returns their output.
func (o *operator) follow(anchor string) string {
	o.t.Helper()
	shell := exec.Command("bash", "-euo", "pipefail", "-c", o.setup+o.take(anchor))
	shell.Env, shell.Dir = o.env, "../.."
	return o.node.Spawn(shell).Success()
}

func (o *operator) take(anchor string) string {
	o.t.Helper()
	commands := commandsIn(o.unread[anchor])
	if commands == "" {
		o.t.Fatalf("the runbook has no commands under %s", anchor)
	}
	delete(o.unread, anchor)
	return commands
}

func commandsIn(section string) (commands string) {
	for _, block := range regexp.MustCompile("(?s)```\\w*\n(.*?)```").FindAllStringSubmatch(section, -1) {
		commands += block[1]
	}
	return commands
}

// chartPod returns the variables that describe an agent's pod to the stand-in for kubectl.
func chartPod(t *testing.T) []string {
	manifest, err := os.ReadFile("../../deploy/egress-guard.yaml")
	rig.Check(t, err)
	_, text, _ := strings.Cut(string(manifest), "\nkind: DaemonSet\n")
	var daemonSet struct {
		Metadata struct{ Namespace string }
		Spec     struct {
			Template struct {
				Metadata struct{ Labels map[string]string }
			}
		}
	}
	rig.Check(t, yaml.Unmarshal([]byte(text), &daemonSet))
	labels := " "
	for name, value := range daemonSet.Spec.Template.Metadata.Labels {
		labels += name + "=" + value + " "
	}
	return []string{"POD_NAMESPACE=" + daemonSet.Metadata.Namespace, "POD_LABELS=" + labels}
}
