//go:build platform

package platform

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"egress-guard/tests/rig"
)

// fromManual returns what the first group of a pattern finds in the page on the 429.
func fromManual(t *testing.T, pattern string) string {
	t.Helper()
	page, err := os.ReadFile("../../docs/handling-429.md")
	rig.Check(t, err)
	found := regexp.MustCompile(pattern).FindSubmatch(page)
	if found == nil {
		t.Fatalf("the manual has nothing like %s", pattern)
	}
	return string(found[1])
}

func TestTheManualsSettingsTurnPropagationOn(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	node.Policy(policyFile, edgeRuntime)
	node.Start()
	p := &Platform{t: t}
	api := node.Remote().Serve(80, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.Header.Get("traceparent"))
	}))
	dir, user := t.TempDir(), clientOn(t, node.Remote())
	p.write(dir, "forward.cjs", p.read("testdata/propagation/forward.cjs"))
	rig.Check(t, os.Symlink(p.npmPackages("propagation"), filepath.Join(dir, "node_modules")))

	// check starts a function, and sends it one traced request.
	check := func(name string, passesOn bool, setting string, command ...string) {
		cmd := exec.Command(command[0], command[1:]...)
		cmd.Dir = dir
		// With its detectors on, Node's OpenTelemetry would look for a cloud's metadata server.
		cmd.Env = []string{"HOME=" + dir, "API=" + api.URL, "DENO_NO_UPDATE_CHECK=1", "OTEL_NODE_RESOURCE_DETECTORS=none", setting}
		function, trace := node.Container(Cgroup(name)), rig.NewTrace()
		function.Spawn(cmd).AwaitOutput("listening")

		request, err := http.NewRequest(http.MethodPost, "http://"+function.Host.Addr(publicPort), nil)
		rig.Check(t, err)
		request.Header.Set("traceparent", trace.Parent())
		rig.Equal(t, name+" passes the trace on", strings.Contains(send(t, user, request).Body, string(trace)), passesOn)
		advice := Cgroup(name) + ": its calls count as untraced: it receives traces and does not pass them on"
		rig.Await(t, "status blames "+name, func() bool { return strings.Contains(node.CLI("status"), advice) }, !passesOn)
	}

	const noSetting = "UNUSED=1"
	for runtime, command := range map[Runtime][]string{
		Deno: {"deno", "run", "--allow-all", "--no-config", "forward.cjs"},
		Node: {"node", "forward.cjs"},
	} {
		setting := fromManual(t, fmt.Sprintf("(?m)^\\| %s \\| `([^`]+)`", runtime))
		check(string(runtime)+"-plain", false, noSetting, command...)
		check(string(runtime), true, strings.ReplaceAll(setting, `"`, ""), command...)
	}

	handler := strings.ReplaceAll(fromManual(t, "(?s)```js\n(.*?)```"), "http://billing", api.URL)
	p.write(dir, "example.js", []byte(handler+`Deno.serve({ port: 8080, onListen: () => console.error("listening") }, handle);`))
	check("JavaScript", true, noSetting, "deno", "run", "--allow-all", "--no-config", "example.js")

	example := strings.ReplaceAll(fromManual(t, "(?s)```python\n(.*?)```"), "http://billing", api.URL)
	program := "import requests, sys\nfrom flask import Flask, request\nfrom werkzeug.serving import make_server\napp = Flask('example')\n" + example +
		"server = make_server('0.0.0.0', 8080, app)\nprint('listening', file=sys.stderr, flush=True)\nserver.serve_forever()\n"
	check("Python", true, noSetting, "/usr/bin/python3", "-c", program)
}
