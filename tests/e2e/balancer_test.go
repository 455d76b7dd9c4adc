package e2e

import (
	"fmt"
	"io"
	"net/netip"
	"testing"

	"egress-guard/tests/rig"
)

func TestSkipAndOnlyApplyToWhatWasDialled(t *testing.T) {
	t.Parallel()
	for _, balancerFirst := range []bool{true, false} {
		node := rig.NewNode(t)
		remote := node.Remote()
		api := remote.Serve(8080, nil)
		web := []string{"10.96.0.1:80", "[fd00:96::1]:80"}
		database, elsewhere := "10.96.0.2:5432", "10.97.0.1:80"
		addBalancer := func() {
			for service, backend := range map[string]string{web[0]: api.Addr, web[1]: api.Addr6, database: api.Addr, elsewhere: api.Addr} {
				balance(t, node.Cgroup, netip.MustParseAddrPort(service), netip.MustParseAddrPort(backend))
			}
		}
		node.Policy("only.yaml", rig.Policy("only", "/fn/only", twoEach, `only: {ports: [80], cidrs: [10.96.0.0/16, "fd00:96::/32"]}`))
		node.Policy("skip.yaml", rig.Policy("skip", "/late/skip", twoEach, "skip: {ports: [5432], cidrs: [10.97.0.0/16]}"))
		node.MakeCgroup("/fn")
		if balancerFirst {
			addBalancer()
		}
		agent := node.Start()
		if !balancerFirst {
			addBalancer()
		}

		only, skip := node.Container("/fn/only"), node.Container("/late/skip")
		rig.Eventually(t, "the agent knows the root's new child", func() bool { return attachmentOf(t, node, "skip").Guarded })
		if balancerFirst {
			wantUnguarded(t, skip, "http://"+database)
			agent.Upgrade()
		}
		for _, service := range web {
			wantGuarded(t, only, "http://"+service)
			wantGuarded(t, skip, "http://"+service)
		}
		for _, url := range []string{"http://" + database, "http://" + elsewhere} {
			wantUnguarded(t, only, url)
			wantUnguarded(t, skip, url)
		}
		wantUnguarded(t, only, api.URL)

		if !balancerFirst {
			continue
		}
		// So does all else that asks whether a connection is guarded.
		skipped, guarded := skip.Open(database), only.Open(web[0])
		guarded.Get("/", rig.NewTrace())
		rig.Equal(t, "unguarded connections", attachmentOf(t, node, "skip").UnguardedConnections, 0)
		node.CLI("block", "skip")
		node.CLI("block", "only")
		_ = guarded.AwaitEnd()
		rig.Equal(t, "a skipped connection after a block", skipped.Get("/", rig.Untraced).Status, 200)
	}
}

func TestAServiceThatLeadsBackToThePodIsACall(t *testing.T) {
	t.Parallel()
	node := newKubeNode(t)
	pod := node.pod("shop", "web", "burstable")
	app := node.Container(fmt.Sprintf(containerd, pod, 1))
	front := app.Sibling(fmt.Sprintf(containerd, pod, 2)).Serve(8012, nil)
	balance(t, node.Cgroup, netip.MustParseAddrPort("10.96.0.1:80"), netip.MustParseAddrPort(front.Addr))
	agent := node.Start(node.flags...)

	// A request that names no host is a call to the address that was dialled.
	for range 3 {
		conn := app.Dial("10.96.0.1:80")
		_, err := io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
		rig.Check(t, err)
		_, err = io.ReadAll(conn)
		rig.Check(t, err)
	}
	agent.AwaitOutput("host=10.96.0.1")
	wantGuarded(t, app, "http://10.96.0.1")
	wantUnguarded(t, app, front.URL)
}
