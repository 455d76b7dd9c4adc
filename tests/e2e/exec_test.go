package e2e

import (
	"fmt"
	"net/http"
	"os"
	"testing"

	"egress-guard/tests/rig"
)

// Under this argument the test binary is a small client, so that exec has a
// program to run. It prints each status, and exits with 7.
const threeRequests = "make-three-requests"

func init() {
	if len(os.Args) != 3 || os.Args[1] != threeRequests {
		return
	}
	for range 3 {
		reply, err := rig.Fetch(&http.Client{Transport: &http.Transport{}}, os.Args[2], rig.Untraced)
		fmt.Println(reply.Status, err)
	}
	os.Exit(7)
}

func TestExecRunsACommandAsTheFunction(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("checkout", "/fn/not-made-yet", twoEach))
	agent := node.Start()
	self, err := os.Executable()
	rig.Check(t, err)

	result := node.TryCLI("exec", "checkout", "--", self, threeRequests, api.URL)

	rig.Equal(t, "output", result.Stdout, "200 <nil>\n200 <nil>\n429 <nil>\n")
	rig.Equal(t, "exit status", result.Code, 7)
	rig.Equal(t, "refused", agent.Requests("checkout", "refused"), 1)

	wantFailure(t, node.TryCLI("exec", "no-such-function", "--", self, threeRequests, api.URL), "no-such-function")
	rig.Equal(t, "requests upstream", api.Requests(), 2)
}

func TestExecMakesItsCommandTrustTheCA(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	address := remote.IP.String()
	inspection := node.Inspect(address)
	api := remote.ServeHTTPS(443, inspection.Issue(address), nil, "http/1.1")
	node.Policy("a.yaml", rig.Policy("checkout", "/fn/checkout", twoEach, inspection.Line))
	node.Start(inspection.Flags...)
	self, err := os.Executable()
	rig.Check(t, err)

	result := node.TryCLI("exec", "checkout", "--", self, threeRequests, api.URL)

	rig.Equal(t, "output", result.Stdout, "200 <nil>\n200 <nil>\n429 <nil>\n")
	wantShown(t, node.CLI("trace", "checkout"), "global, 3 of 2", "3 1 https://"+address+"/")
}
