package e2e

import (
	"errors"
	"io"
	"net/http"
	"syscall"
	"testing"

	"egress-guard/tests/rig"
)

// pausingServer answers /pause in two halves, and waits for resume in between.
type pausingServer struct {
	*rig.Server
	resume chan struct{}
}

func servePausing(host *rig.Host) pausingServer {
	resume := make(chan struct{}, 1)
	return pausingServer{resume: resume, Server: host.Serve(80, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/pause" {
			return
		}
		io.WriteString(w, "first half, ")
		w.(http.Flusher).Flush()
		select {
		case <-resume:
			io.WriteString(w, "second half")
		case <-r.Context().Done():
		}
	}))}
}

// finish checks that a paused response arrives whole.
func (s pausingServer) finish(t *testing.T, response *http.Response) {
	t.Helper()
	s.resume <- struct{}{}
	body, err := io.ReadAll(response.Body)
	rig.Check(t, err)
	rig.Equal(t, "the response in flight", string(body), "first half, second half")
}

func TestExitLetsRequestsInFlightFinish(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := servePausing(node.Remote())
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	agent := node.Start("--drain-timeout", "1h")
	a := node.Container("/fn/a")
	idle, busy := a.Open(api.Addr).Relay(), a.Open(api.Addr).Relay()
	direct := a.Open(api.Addr)
	direct.Get("/", rig.NewTrace())
	response := busy.Begin("/pause", rig.NewTrace())

	agent.Signal(syscall.SIGTERM)

	rig.Equal(t, "the end of an idle connection", idle.AwaitEnd(), io.EOF)
	idle.Close()
	rig.Equal(t, "a new connection meanwhile", a.Get(api.URL, rig.NewTrace()).Status, http.StatusOK)
	api.finish(t, response)
	rig.Equal(t, "the end of the busy connection", busy.AwaitEnd(), io.EOF)
	busy.Close()
	agent.Success()
	wantUnguarded(t, a, api.URL)
	rig.Equal(t, "a direct connection afterwards", direct.Get("/", rig.NewTrace()).Status, http.StatusOK)
}

func TestExitCutsWhatOutlastsTheDrainTimeout(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := servePausing(node.Remote())
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	agent := node.Start("--drain-timeout", "200ms")
	response := node.Container("/fn/a").Open(api.Addr).Relay().Begin("/pause", rig.NewTrace())

	agent.Stop()

	if _, err := io.ReadAll(response.Body); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the response ended with %v, want a reset", err)
	}
}

func TestNothingOfOursIsLeft(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		setting string
		end     func(*rig.Node, *rig.Agent)
	}{
		"after exit":                {end: func(_ *rig.Node, agent *rig.Agent) { agent.Stop() }},
		"after an upgrade and exit": {end: func(_ *rig.Node, agent *rig.Agent) { agent.Upgrade().Stop() }},
		"after a crash, a restart and exit": {end: func(node *rig.Node, agent *rig.Agent) {
			agent.Kill()
			node.Start().Stop()
		}},
		"after a crash and uninstall": {end: func(node *rig.Node, agent *rig.Agent) {
			agent.Kill()
			node.CLI("uninstall")
			node.CLI("uninstall")
		}},
		"after deny and uninstall": {setting: "onAgentDown: deny", end: func(node *rig.Node, agent *rig.Agent) {
			agent.Stop()
			node.CLI("uninstall")
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := rig.NewNode(t)
			api := node.Remote().Serve(80, nil)
			node.Policy("a.yaml", rig.Policy("a", "/fn/*", twoEach, c.setting))
			functions := []*rig.Function{node.Function("/fn/host"), node.Container("/fn/plain"), node.Container("/fn/tuned")}
			// A setting that was on before must stay on.
			rig.Check(t, functions[2].Host.Sysctl("ipv4/conf/lo/accept_local", "1"))
			states := func() []rig.State {
				return []rig.State{node.State(), functions[1].Host.State(), functions[2].Host.State()}
			}
			before := states()
			agent := node.Start()
			for _, f := range functions {
				wantGuarded(t, f, api.URL)
			}
			for i, state := range states() {
				if before[i].Changes(state) == "" {
					t.Fatalf("the test sees nothing of the agent's around %s", functions[i].Cgroup)
				}
			}

			c.end(node, agent)

			// The kernel detaches an unpinned program a moment later.
			rig.Await(t, "changes", func() (changes string) {
				for i, state := range states() {
					changes += before[i].Changes(state)
				}
				return changes
			}, "")
			for _, f := range functions {
				wantUnguarded(t, f, api.URL)
			}
		})
	}
}

func TestUninstallLeavesARunningAgentAlone(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.CLI("uninstall") // nothing was ever installed
	node.Start()

	wantFailure(t, node.TryCLI("uninstall"), "agent")

	wantGuarded(t, node.Function("/fn/a"), api.URL)
}
