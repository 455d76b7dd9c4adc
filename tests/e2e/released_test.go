package e2e

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"

	"egress-guard/tests/rig"
)

func TestALiveTakeoverFromTheLastRelease(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := servePausing(node.Remote())
	node.Policy("a.yaml", rig.Policy("a", "/fn/*", twoEach))
	host, container := node.Function("/fn/host"), node.Container("/fn/container")
	state := func() rig.State { return slices.Concat(node.State(), container.Host.State()) }
	untouched := state()
	older := container.Open(api.Addr)
	released := node.LaunchReleased("--drain-timeout", "1h")
	released.AwaitReady()
	spent, halfSpent := rig.NewTrace(), rig.NewTrace()
	rig.Equal(t, "admitted", container.Admitted(3, api.URL, spent), 2)
	rig.Equal(t, "admitted", host.Admitted(1, api.URL, halfSpent), 1)
	rig.Equal(t, "admitted untraced", host.Admitted(1, api.URL, rig.Untraced), 1)
	programs, maps := released.Programs(), released.Maps()
	rig.Equal(t, "the release routes by its mark", routing(untouched).Changes(routing(state())) != "", true)
	rig.Equal(t, "the release has its chain", slices.ContainsFunc(state(), isPrerouting), true)
	load := rig.StartLoad(t, 2, map[*rig.Function][]string{host: {api.URL, api.URL6}, container: {api.URL, api.URL6}})
	idle, busy := host.Open(api.Addr), container.Open(api.Addr)
	idle.Get("/", rig.NewTrace())
	response := busy.Begin("/pause", rig.NewTrace())

	agent := node.Launch()

	// While the release drains, its successor serves the new connections.
	rig.Equal(t, "the end of an idle connection", idle.AwaitEnd(), io.EOF)
	idle.Close()
	rig.Refused(t, container.Get(api.URL, spent))
	load.AwaitProgress()
	api.finish(t, response)
	busy.Close()
	released.Success()
	agent.AwaitReady()

	rig.Await(t, "rules and routes", func() string { return routing(untouched).Changes(routing(state())) }, "")
	rig.Await(t, "the release's chain", func() bool { return slices.ContainsFunc(state(), isPrerouting) }, false)
	rig.Await(t, "the release's programs", func() string { return stillLoaded(t, programs, ebpf.NewProgramFromID) }, "[]")
	inherited := agent.Maps()
	maps = slices.DeleteFunc(maps, func(id ebpf.MapID) bool { return slices.Contains(inherited, id) })
	rig.Await(t, "the release's maps", func() string { return stillLoaded(t, maps, ebpf.NewMapFromID) }, "[]")
	rig.Equal(t, "listeners in the container", len(container.Host.Sockets(netlink.TCP_LISTEN)), 0)
	rig.Equal(t, "left of a trace", container.Admitted(3, api.URL, halfSpent), 1)
	rig.Equal(t, "left for untraced calls", container.Admitted(3, api.URL, rig.Untraced), 1)
	older.Relay().Close()

	// There is no way back, and trying harms nothing.
	rig.Equal(t, "the release's exit code", node.LaunchReleased().Wait().Code, 1)
	load.AwaitProgress()
	load.Stop()

	agent.Stop()
	rig.Await(t, "changes", func() string { return untouched.Changes(state()) }, "")
}

// routing returns the rules and routes of a state.
func routing(state rig.State) rig.State {
	return slices.DeleteFunc(slices.Clone(state), func(fact string) bool {
		return !strings.HasPrefix(fact, "rule ") && !strings.HasPrefix(fact, "route ")
	})
}

func isPrerouting(fact string) bool {
	return strings.HasPrefix(fact, "nftables chain egress_guard/prerouting ")
}

// stillLoaded names the eBPF objects that a pin, a hook or a process keeps in the kernel.
func stillLoaded[ID any, Object io.Closer](t *testing.T, ids []ID, open func(ID) (Object, error)) string {
	t.Helper()
	var names []string
	for _, id := range ids {
		object, err := open(id)
		if errors.Is(err, os.ErrNotExist) {
			continue
		}
		rig.Check(t, err)
		names = append(names, fmt.Sprint(object))
		object.Close()
	}
	return fmt.Sprint(names)
}

func TestATakeoverFromTheLastReleaseKeepsReceivedIDs(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", receivedPolicy("local: 5, global: 0"))
	a := node.Container("/fn/a")
	released := node.LaunchReleased()
	released.AwaitReady()
	id := rig.NewTrace()
	node.Function("/visitor").Get(a.Serve(80, nil).URL, id)

	agent := released.Upgrade()
	rig.Equal(t, "calls of the received trace", a.Admitted(10, api.URL, id), 5)
	rig.Equal(t, "calls with a made-up id", a.Admitted(1, api.URL, rig.NewTrace()), 0)
	rig.Equal(t, "fallbacks", agent.Metric(fallbackMetric), 0)
}
