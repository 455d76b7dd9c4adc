package e2e

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"

	"egress-guard/policy"
	"egress-guard/tests/rig"
)

// The kernel applies skip and only in bpf/classify.h, and the agent in
// [policy.Policy.Guards]. Under deny with no agent, connect fails with
// ECONNREFUSED exactly where the kernel would guard. The functions have no
// interface up, so every other connect fails for want of a route, and no packet
// is ever sent.
func TestTheKernelAndTheAgentAgreeOnSkipAndOnly(t *testing.T) {
	t.Parallel()
	const seed = 1
	random := randomDestinations{rand.New(rand.NewPCG(seed, 0))}
	node := rig.NewNode(t)
	policies := make([]*policy.Policy, rig.Scale(60, 10))
	for i := range policies {
		cgroup := fmt.Sprint("/fn/", i)
		var text string
		text, policies[i] = random.policy(cgroup)
		node.Policy(fmt.Sprint(i, ".yaml"), text)
		node.MakeCgroup(cgroup)
	}
	node.Start().Kill()

	offline := node.Container("/offline")
	links, err := offline.Host.Netlink.LinkList()
	rig.Check(t, err)
	for _, link := range links {
		addrs, err := offline.Host.Netlink.AddrList(link, netlink.FAMILY_V4) // their routes outlast the link
		rig.Check(t, err)
		for _, addr := range addrs {
			rig.Check(t, offline.Host.Netlink.AddrDel(link, &addr))
		}
		rig.Check(t, offline.Host.Netlink.LinkSetDown(link))
	}

	verdicts := map[bool]int{}
	for _, p := range policies {
		f := offline.Sibling(p.Cgroups[0])
		for range 200 {
			dst := random.destination()
			socket, err := f.Connect("tcp", dst.String())
			if err == nil {
				socket.Close()
				t.Fatalf("there is a route to %s", dst)
			}
			guarded := errors.Is(err, syscall.ECONNREFUSED)
			if guarded != p.Guards(dst) {
				t.Fatalf("skip %v, only %v: connect to %s gave %q, but Guards is %v", p.Skip, p.Only, dst, err, p.Guards(dst))
			}
			verdicts[guarded]++
		}
		f.Exit()
	}
	if min(verdicts[true], verdicts[false])*10 < verdicts[true]+verdicts[false] {
		t.Errorf("%d were guarded and %d were not, which tests too little of one kind", verdicts[true], verdicts[false])
	}
}

// randomDestinations draws from near a few ports and addresses, so that lists
// overlap and destinations fall on both sides of their edges.
type randomDestinations struct{ *rand.Rand }

func (r randomDestinations) port() uint16 {
	// 20480 is 80 with its bytes swapped, and 5432 is skipped by default.
	ports := []uint16{1, 80, 81, 443, 5432, 20480, 65535}
	return ports[r.IntN(len(ports))]
}

func (r randomDestinations) address() netip.Addr {
	// The last two have the bits of an IPv4 address, but are not IPv4.
	near := []string{"10.1.2.3", "127.0.0.1", "192.0.2.255", "fd00:1::3", "2001:db8::ffff", "::1", "::10.1.2.3", "a01:203::"}
	bytes := netip.MustParseAddr(near[r.IntN(len(near))]).AsSlice()
	if r.IntN(4) > 0 {
		bytes[r.IntN(len(bytes))] ^= 1 << r.IntN(8)
	}
	addr, _ := netip.AddrFromSlice(bytes)
	return addr
}

func (r randomDestinations) destination() netip.AddrPort {
	addr := r.address()
	if r.IntN(4) == 0 {
		addr = netip.AddrFrom16(addr.As16()) // as a dual-stack socket dials IPv4
	}
	return netip.AddrPortFrom(addr, r.port())
}

func (r randomDestinations) prefix() netip.Prefix {
	addr := r.address()
	lengths := []int{0, addr.BitLen(), r.IntN(addr.BitLen()), r.IntN(addr.BitLen()), r.IntN(addr.BitLen())}
	return netip.PrefixFrom(addr, lengths[r.IntN(len(lengths))]).Masked()
}

// list returns a policy's line for skip or only. It may be empty.
func (r randomDestinations) list(key string) string {
	var ports, cidrs, fields []string
	for range r.IntN(3) {
		ports = append(ports, fmt.Sprint(r.port()))
	}
	for range r.IntN(4) {
		cidrs = append(cidrs, fmt.Sprintf("%q", r.prefix()))
	}
	if len(ports) > 0 {
		fields = append(fields, "ports: ["+strings.Join(ports, ", ")+"]")
	}
	if len(cidrs) > 0 {
		fields = append(fields, "cidrs: ["+strings.Join(cidrs, ", ")+"]")
	}
	if len(fields) == 0 || r.IntN(4) == 0 {
		return ""
	}
	return key + ": {" + strings.Join(fields, ", ") + "}"
}

// policy draws until a policy is valid. One with a port in both lists is not.
func (r randomDestinations) policy(cgroup string) (string, *policy.Policy) {
	for {
		text := rig.Policy("", cgroup, twoEach, "onAgentDown: deny", r.list("skip"), r.list("only"))
		if p, err := policy.Parse("random.yaml", []byte(text)); err == nil {
			return text, p
		}
	}
}
