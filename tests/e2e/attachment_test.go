package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"egress-guard/tests/rig"
	"egress-guard/userspace/cli/sandbox"
)

// attachment is the part of "status --json" that says whether a function is guarded.
type attachment struct {
	Name, Reason         string
	Guarded              bool
	Cgroups              []string
	UnguardedConnections int
	Namespaces           []struct {
		Inode      uint64
		Interfaces []string
	}
}

func attachmentOf(t *testing.T, node *rig.Node, function string) attachment {
	t.Helper()
	var status struct{ Functions []attachment }
	rig.Check(t, json.Unmarshal([]byte(node.CLI("status", "--json")), &status))
	i := slices.IndexFunc(status.Functions, func(f attachment) bool { return f.Name == function })
	if i < 0 {
		t.Fatalf("status has no function %s: %+v", function, status)
	}
	return status.Functions[i]
}

// interfaces lists the guarded interfaces, each with its namespace.
func (a attachment) interfaces() string {
	var names []string
	for _, ns := range a.Namespaces {
		for _, name := range ns.Interfaces {
			names = append(names, fmt.Sprint(ns.Inode, "/", strings.Fields(name)[0]))
		}
	}
	slices.Sort(names)
	return strings.Join(names, " ")
}

func TestStatusShowsTheRealAttachment(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	remote := node.Remote()
	api := remote.Serve(80, nil)
	node.Policy("a.yaml", rig.Policy("a", "/fn/a", twoEach))
	node.Policy("absent.yaml", rig.Policy("absent", "/fn/absent", twoEach))
	a := node.Container("/fn/a")
	old := a.Open(api.Addr)
	wantFailure(t, node.TryCLI("status"), "agent")
	node.Start()
	interfaces := func() string { return attachmentOf(t, node, "a").interfaces() }

	a.Open(api.Addr).Get("/", rig.Untraced)
	got := attachmentOf(t, node, "a")
	rig.Equal(t, "guarded", got.Guarded, true)
	rig.Equal(t, "cgroups", fmt.Sprint(got.Cgroups), "[/fn/a]")
	rig.Equal(t, "interfaces", got.interfaces(), fmt.Sprintf("%d/eth0", a.Host.Inode()))
	rig.Equal(t, "connections older than the agent", got.UnguardedConnections, 1)
	if absent := attachmentOf(t, node, "absent"); absent.Guarded || !strings.Contains(absent.Reason, "cgroup") {
		t.Errorf("a function without a cgroup: %+v", absent)
	}

	old.Close()
	rig.Await(t, "connections older than the agent", func() int { return attachmentOf(t, node, "a").UnguardedConnections }, 0)

	rig.Check(t, sandbox.Connect(
		sandbox.End{Host: a.Host.Host, Interface: "late", Addrs: nearEnd},
		sandbox.End{Host: remote.Host, Interface: "late", Addrs: farEnd},
	))
	rig.Await(t, "interfaces", interfaces, fmt.Sprintf("%[1]d/eth0 %[1]d/late", a.Host.Inode()))

	a.Remove()
	anew := node.Container("/fn/a")
	rig.Await(t, "interfaces", interfaces, fmt.Sprintf("%d/eth0", anew.Host.Inode()))
}

// squatOnOurTable makes a namespace impossible to prepare: while the returned
// socket is open, no other may touch a table of the agent's name.
func squatOnOurTable(t *testing.T, host *rig.Host) io.Closer {
	t.Helper()
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{NetNS: host.FD()})
	rig.Check(t, err)
	t.Cleanup(func() { conn.Close() })
	const owned = 2 // NFT_TABLE_F_OWNER
	attributes, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: unix.NFTA_TABLE_NAME, Data: []byte("egress_guard\x00")},
		{Type: unix.NFTA_TABLE_FLAGS, Data: []byte{0, 0, 0, owned}},
	})
	rig.Check(t, err)
	message := func(kind netlink.HeaderType, flags netlink.HeaderFlags, data ...byte) netlink.Message {
		return netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: data}
	}
	_, err = conn.SendMessages([]netlink.Message{
		message(unix.NFNL_MSG_BATCH_BEGIN, 0, 0, 0, 0, unix.NFNL_SUBSYS_NFTABLES),
		message(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_NEWTABLE, netlink.Create|netlink.Acknowledge,
			append([]byte{unix.NFPROTO_INET, 0, 0, 0}, attributes...)...),
		message(unix.NFNL_MSG_BATCH_END, 0, 0, 0, 0, unix.NFNL_SUBSYS_NFTABLES),
	})
	rig.Check(t, err)
	_, err = conn.Receive()
	rig.Check(t, err)
	return conn
}

func TestANamespaceThatCannotBePreparedIsReportedAndRetried(t *testing.T) {
	t.Parallel()
	node := rig.NewNode(t)
	api := node.Remote().Serve(80, nil)
	node.Policy("lax.yaml", rig.Policy("lax", "/fn/lax", twoEach))
	node.Policy("strict.yaml", rig.Policy("strict", "/fn/strict", twoEach, "onAgentDown: deny"))
	pod := node.Container("/pause")
	squatter := squatOnOurTable(t, pod.Host)
	node.Start()
	lax, strict := pod.Sibling("/fn/lax"), pod.Sibling("/fn/strict")

	wantUnguarded(t, lax, api.URL)
	wantDialError(t, strict, api.Addr, syscall.ECONNREFUSED)
	if got := attachmentOf(t, node, "lax"); got.Guarded || !strings.Contains(got.Reason, "nftables") {
		t.Errorf("status: %+v", got)
	}

	squatter.Close()
	rig.Eventually(t, "status says guarded", func() bool { return attachmentOf(t, node, "lax").Guarded })
	wantGuarded(t, lax, api.URL)
	wantGuarded(t, strict, api.URL)
}
