//go:build platform

package platform

import (
	"encoding/json"
	"strings"
	"testing"

	"egress-guard/tests/rig"
	"egress-guard/userspace/admin"
)

func TestAnOperatorSeesWhatLoopedThroughTheGateway(t *testing.T) {
	t.Parallel()
	p := Start(t, Config{Functions: pair(Deno, true), Policy: edgeRuntime})

	// The second loop stays within one process.
	for _, through := range [][]string{ab, {"a"}} {
		for _, over := range []Transport{HTTPS, HTTP} {
			trace := rig.NewTrace()
			wantEndAtLocal(t, p.Run(Loop{Through: through, Shape: Waiting, Over: over, Trace: trace}), local)
			wantCycle(t, p, trace, through...)
		}
	}
	wantShown(t, p, []string{"status"}, gatewayName)
	wantShown(t, p, top, gatewayName)
}

func TestAnOperatorSeesThePathsOfAnUntracedLoop(t *testing.T) {
	t.Parallel()
	p := Start(t, Config{Functions: pair(Deno, false), Policy: edgeRuntime})

	wantRefusals(t, p.Run(Loop{Through: ab, Shape: Background, Over: HTTP}), "global")

	wantShown(t, p, []string{"trace", Cgroup("a")}, pathPrefix+"b")
	wantShown(t, p, top, pathPrefix+"b")
}

var top = []string{"top", "--interval", "0.1"}

// wantCycle checks that the trace reads as a cycle through the functions' paths.
func wantCycle(t *testing.T, p *Platform, trace rig.Trace, through ...string) {
	t.Helper()
	var report admin.Trace
	rig.Check(t, json.Unmarshal([]byte(p.Nodes[0].CLI("trace", string(trace), "--json")), &report))
	rig.Equal(t, "the shape of "+report.Summary, report.Shape, admin.Cycle)
	for _, function := range through {
		wantShown(t, p, []string{"trace", string(trace)}, pathPrefix+function)
	}
}

func wantShown(t *testing.T, p *Platform, command []string, text string) {
	t.Helper()
	if output := p.Nodes[0].CLI(command...); !strings.Contains(output, text) {
		t.Errorf("%v does not show %s:\n%s", command, text, output)
	}
}
