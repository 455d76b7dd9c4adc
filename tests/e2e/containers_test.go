package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
)

func TestContainersComeAndGo(t *testing.T) {
	t.Parallel()
	const atOnce = 10
	containers := rig.Scale(200, 20)
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("all.yaml", rig.Policy("", "/containers/*", "local: 1000, global: 1000"))
	node.MakeCgroup("/containers")
	agent := node.Start()
	idle := measure(node, agent)

	// All share one trace, which outlives them and so tells how many were counted.
	trace, retransmitted, threads := rig.NewTrace(), 0, 0
	for first := 0; first < containers; first += atOnce {
		var batch []*rig.Function
		for i := range atOnce {
			c := node.Container(fmt.Sprint("/containers/", first+i))
			rig.Equal(t, "the server's view", c.Get(api.URL, trace).Body, c.Host.IP.String())
			retransmitted += min(1, c.Host.TCPCounter("TCPSynRetrans"))
			batch = append(batch, c)
		}
		for _, c := range batch {
			c.Remove()
		}
		if first == 0 {
			threads = agent.Threads()
		}
	}

	rig.Await(t, "resources", func() resources { return measure(node, agent) }, idle)
	// Go keeps the threads of its busiest moment, but needs none per container.
	if now := agent.Threads(); now > threads+atOnce {
		t.Errorf("threads grew from %d to %d", threads, now)
	}
	// A retransmission comes after a second, which emulation alone can take.
	if allowed := rig.Scale(containers/20, containers/2); retransmitted > allowed {
		t.Errorf("%d of %d first calls waited for a retransmitted SYN", retransmitted, containers)
	}

	node.Policy("last.yaml", rig.Policy("last", "/last", fmt.Sprintf("local: %d, global: 0", containers+1)))
	// A connection older than its policy would be refused with a reset, not a 429.
	rig.Eventually(t, "the policy is loaded", func() bool { return strings.Contains(node.CLI("status", "--json"), `"last"`) })
	last := node.Function("/last")
	rig.Equal(t, "status", last.Get(api.URL, rig.Untraced).Status, http.StatusTooManyRequests)
	rig.Equal(t, "left of the trace's budget", last.Admitted(3, api.URL, trace), 1)
}

// resources is what an agent must give back when containers go.
type resources struct{ Descriptors, MapEntries, Slots, Series, Interfaces int }

func (r resources) String() string {
	return fmt.Sprintf("%d descriptors, %d map entries, %d slots, %d series, %d interfaces", r.Descriptors, r.MapEntries, r.Slots, r.Series, r.Interfaces)
}

func measure(node *rig.Node, agent *rig.Agent) resources {
	series := agent.Metrics().Series()
	return resources{agent.SettledDescriptors(), agent.MapEntries(), agent.UsedSlots(), series, node.Links()}
}

func TestACgroupAndNamespaceMadeAnewAreGuarded(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/system.slice/a.service", twoEach))
	early := node.Container("/system.slice/a.service")
	node.Start()
	wantGuarded(t, early, api.URL)
	early.Remove()

	for range rig.Scale(10, 3) {
		for _, start := range []func(string) *rig.Function{node.Container, node.Function} {
			f := start("/system.slice/a.service")
			wantGuarded(t, f, api.URL)
			f.Remove()
		}
		rig.Check(t, node.MakeCgroup("/system.slice").Remove())
	}
}

func TestANamespaceIsLetGoWhenItsLastFunctionEnds(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/*", twoEach))
	node.Start()
	pause := node.Container("/pause")
	before := pause.Host.State()
	first, second := pause.Sibling("/fn/first"), pause.Sibling("/fn/second")
	wantGuarded(t, first, api.URL)
	session := second.Open(api.Addr)

	first.Exit()
	wantGuarded(t, second, api.URL)
	rig.Equal(t, "status", session.Get("/", rig.NewTrace()).Status, http.StatusOK)

	session.Close()
	second.Exit()
	rig.Await(t, "changes", func() string { return before.Changes(pause.Host.State()) }, "")

	// The container restarts inside the same pod.
	wantGuarded(t, pause.Sibling("/fn/first"), api.URL)
}

func TestANamespaceWithoutAFunctionIsLeftAlone(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/containers/fn-*", twoEach))
	node.Start()
	bystander := node.Container("/containers/database")
	before := bystander.Host.State()

	wantUnguarded(t, bystander, api.URL)
	wantGuarded(t, node.Container("/containers/fn-a"), api.URL)

	rig.Equal(t, "changes", before.Changes(bystander.Host.State()), "")
	rig.Equal(t, "retransmitted SYNs", bystander.Host.TCPCounter("TCPSynRetrans") <= rig.Scale(0, 1), true)
}

func TestTheLastWordsOfAContainerArrive(t *testing.T) {
	t.Parallel()
	const size = 256 << 10
	node := rig.NewNode(t)
	gone, received := make(chan struct{}), make(chan int64, 1)
	api := node.Remote().Serve(80, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		<-gone
		n, _ := io.Copy(io.Discard, r.Body)
		received <- n
	}))
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Start()
	pod := node.Container("/pause")
	a := pod.Sibling("/fn/a")

	// A job sends its result and exits, before the server has read any of it.
	conn := a.Dial(api.Addr, rig.Sockopt(unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 2*size))
	_, err := fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: api\r\nContent-Length: %d\r\n\r\n%s", size, make([]byte, size))
	rig.Check(t, err)
	conn.Close()
	a.Remove()
	rig.Eventually(t, "the agent has seen the cgroup go", func() bool { return len(attachmentOf(t, node, "a").Cgroups) == 0 })
	close(gone)

	rig.Eventually(t, "the server has read the request", func() bool { return len(received) > 0 })
	rig.Equal(t, "bytes received", <-received, size)
}
